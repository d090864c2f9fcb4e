"""CSV and DataFrame input and output: reading, randomizing and estimating tables."""
