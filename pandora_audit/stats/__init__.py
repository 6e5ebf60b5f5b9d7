"""Estimates with one-sided 95% bounds. NumPy, SciPy and scikit-learn only."""
