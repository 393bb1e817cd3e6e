"""Run directories: their files, checkpoints, atomic writes and migrations."""
