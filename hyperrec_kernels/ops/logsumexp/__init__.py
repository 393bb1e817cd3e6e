"""The log-sum-exp of all scores between two tables, and the InfoNCE loss."""
