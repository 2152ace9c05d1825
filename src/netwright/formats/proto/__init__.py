"""Protocol buffers, as text and as bytes, described by field tables."""
