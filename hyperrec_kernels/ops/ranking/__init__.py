"""Pair scores and ranking losses. `loss` selects one of the three `*_negatives` algorithms."""
