"""Sparse × dense products, propagation and row gathers."""
