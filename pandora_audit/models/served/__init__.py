"""Models behind a URL. Records leave this machine here, and nowhere else."""
