"""Generates and updates an app's collection files from its source, for `init` and `sync`."""
