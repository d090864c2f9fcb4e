"""The state of a device: its budget ledger, its recorded values and their storage."""
