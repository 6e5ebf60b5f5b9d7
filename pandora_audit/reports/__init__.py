"""Showing a verdict: JSON, terminal, Markdown and HTML. Nothing here decides one."""
