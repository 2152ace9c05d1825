"""Caffe 1.0, its older forms, and the layers of its best-known forks."""
