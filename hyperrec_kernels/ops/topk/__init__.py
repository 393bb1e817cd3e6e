"""Top-k retrieval."""
