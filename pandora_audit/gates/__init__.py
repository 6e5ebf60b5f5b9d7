"""Limits on what an audit measures, and the one place where a verdict is decided."""
