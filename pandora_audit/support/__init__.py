"""Plumbing that every other package uses: the cache, files, secrecy, settings and progress."""
