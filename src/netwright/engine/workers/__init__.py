"""One step on several workers: who computes what, and what they send each other."""
