"""Tuned CPU kernels over raw memory, written in the small language of `jit`.

Feature maps are float32 and channels-last (NHWC), so a kernel sees a matrix with a row for each
pixel. Strides and offsets count floats.

A kernel's work is split into numbered jobs. No result depends on which thread runs a job, but the
rounding of a sum over pixels depends on the number of threads.
"""
