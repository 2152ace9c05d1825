"""Tuned CPU loops over plain arrays, compiled by Numba on first use and cached on disk.

Images are channels-last, so a kernel sees a matrix with a row for each pixel. No result depends
on which thread runs a job; the rounding of a weight's gradient does on how many there are.
"""
