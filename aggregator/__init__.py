"""The server side: it stores randomized reports and computes unbiased estimates from them."""

# Lazy, so that estimating from a table does not import Flask.
lazy from .app import create_app
lazy from .tabular.estimating import estimate_table

__all__ = ["create_app", "estimate_table"]
