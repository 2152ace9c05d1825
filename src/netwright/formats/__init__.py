"""Bytes and text to `spec` and back. Nothing outside this package knows a dialect's quirks."""
