"""Darknet's files: cfg, .data, .weights and labels."""
