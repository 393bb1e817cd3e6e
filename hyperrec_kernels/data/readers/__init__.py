"""Readers: from the bytes of a file, a data frame or a matrix to columns of ids."""
