"""A policy put to work on its targets. pytest and the command line share all of it."""
