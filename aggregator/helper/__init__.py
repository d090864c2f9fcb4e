"""The DAP helper: an independently operated server that aggregates each report's second share."""
