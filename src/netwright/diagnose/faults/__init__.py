"""Detecting a failed training step, and finding its layer and cause."""
