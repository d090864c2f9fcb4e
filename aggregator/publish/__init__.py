"""Public tables by the US Census Bureau's TopDown method: measure, fit, round and write."""
