"""Optimizers and the learning-rate scheduler."""
