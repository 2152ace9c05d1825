"""Training on several workers: process groups, collectives and partitioning."""
