"""Uploads reports to the aggregator. No true answer reaches this package."""
