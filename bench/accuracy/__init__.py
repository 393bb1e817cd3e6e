"""The models against their baselines, and the papers' studies: `python -m bench.accuracy`."""
