"""Code that runs in the peers' environments, where twocoins is not installed."""
