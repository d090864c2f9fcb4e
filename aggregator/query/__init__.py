"""Answers queries about a stored collection, for the API, the dashboard and `show`."""
