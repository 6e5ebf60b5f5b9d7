"""Made-up secrets, planted in training data to measure memorisation directly."""
