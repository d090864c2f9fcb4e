"""Validation, rate limiting and durable storage of uploaded reports."""
