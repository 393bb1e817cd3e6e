"""Dot products, sparse products and a loss on the edges of a sparse matrix."""
