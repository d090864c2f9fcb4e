"""The DAP leader: accepts uploads, schedules batches and aggregates them with the helper."""
