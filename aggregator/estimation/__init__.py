"""Estimates, comparisons and crosstabs from counts. This package does no I/O."""
