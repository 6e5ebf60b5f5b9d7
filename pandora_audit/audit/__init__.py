"""One audit, as steps from inputs to results. `audit.py` is the front door, and lists the steps."""
