"""Finds alerts, stores them in an outbox, and posts them to a webhook."""
