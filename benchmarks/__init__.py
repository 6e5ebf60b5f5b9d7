"""Measurements of speed and attack strength. Run each as `python -m benchmarks.NAME --help`."""
