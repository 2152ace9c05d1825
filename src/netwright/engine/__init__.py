"""Layer maths on PyTorch: each layer's formula, the tuned execution plan, and the optimizers."""
