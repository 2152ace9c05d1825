"""Converting a model to another format, and verifying the result."""
