"""Motif adjacency matrices."""
