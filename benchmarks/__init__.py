"""Benchmarks of gpucluster. See docs/benchmarks.md."""
