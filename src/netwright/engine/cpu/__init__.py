"""Layers on our own CPU kernels.

A `Region` of consecutive layers records both of its passes, step by step, on a `Tape`. That gives
one program for each set of input shapes, which is then replayed with no Python between the layers.
"""
