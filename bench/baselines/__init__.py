"""The benchmarks' baselines. None of them calls the library's kernels."""
