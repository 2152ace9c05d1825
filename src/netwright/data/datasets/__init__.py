"""Datasets, which give samples by index, for each kind of source."""
