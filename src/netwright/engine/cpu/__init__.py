"""The tuned engine's operations on a CPU, made of the kernels."""
