"""Record stores, decoding, pre-processing, augmentation and batching."""
