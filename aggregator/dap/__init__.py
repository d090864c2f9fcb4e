"""What the DAP leader and helper share: messages, problem documents, keys and tokens."""
