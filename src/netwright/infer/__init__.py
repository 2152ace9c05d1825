"""Inference on NumPy arrays: pre-processing, forward passes and evaluation."""
