"""The backends that run a net, behind one protocol on NumPy arrays."""
