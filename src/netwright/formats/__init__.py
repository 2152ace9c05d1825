"""Readers and writers of every file format. Nothing outside knows a dialect's quirks."""
