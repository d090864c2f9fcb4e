"""Closed-form planning: the relation between device count, margin of error and privacy loss."""
