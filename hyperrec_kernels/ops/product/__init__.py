"""Products and recorded programs of small matrices."""
