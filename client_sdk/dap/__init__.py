"""DAP upload messages and their encryption. Local mode imports only `version`."""
