"""Layer maths on PyTorch: each layer's formula, the tuned plan over them, and the update rules."""
