"""Exact noise samplers and vectorized mechanisms. The lowest layer of the aggregator."""
