"""The tuned engine's CPU operations: tensors and autograd around the kernels."""
