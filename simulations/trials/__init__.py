"""Monte Carlo trials that measure the real estimator's error at a privacy setting."""
