"""Confidence intervals, error models and projections. Nothing here knows about attribute types."""
