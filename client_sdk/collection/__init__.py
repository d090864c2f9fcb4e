"""Collection files: parsing, calibration, schedules, compatibility and trust models."""
