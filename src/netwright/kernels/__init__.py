"""Tuned CPU kernels over raw memory, compiled by Numba on first use and cached on disk.

Feature maps are float32 and channels-last (NHWC), so a kernel sees a matrix with a row for each
pixel. Strides and offsets count floats and addresses count bytes, hence `address + 4 * offset`.

A kernel's work is split into numbered jobs. No result depends on which thread runs a job, but the
rounding of a weight gradient depends on the number of threads.
"""
