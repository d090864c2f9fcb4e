"""The HTTP layer: the JSON API, the dashboard, upload endpoints and the production server."""
