"""Key-value attention through hyperedges, and SHT's transformer."""
