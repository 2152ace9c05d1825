"""Execution plans: which layers run together as one operation, and in what order."""
