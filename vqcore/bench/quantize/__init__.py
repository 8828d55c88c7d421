"""Benchmarks of the quantizers and of residual searches."""
