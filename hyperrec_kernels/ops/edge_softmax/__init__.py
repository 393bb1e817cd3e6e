"""The softmax over the edges of each row of a sparse matrix."""
