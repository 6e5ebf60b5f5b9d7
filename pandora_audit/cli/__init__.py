"""The command line: the same engine, for people outside pytest."""
