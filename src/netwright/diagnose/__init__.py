"""Checks before a run, the monitor, and the explanation of a failed step."""
