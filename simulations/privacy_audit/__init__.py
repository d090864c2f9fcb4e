"""Empirical audits of the samplers' privacy loss, and simulated attacks."""
