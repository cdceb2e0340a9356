"""Benchmarks that start their own processes or have their own command."""
