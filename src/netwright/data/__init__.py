"""Datasets, decoding, pre-processing, augmentation and batching."""
