"""`python -m benchmarks.speed`. Each part is a function of the arguments and a temporary folder."""
