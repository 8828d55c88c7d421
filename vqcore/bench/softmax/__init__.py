"""Benchmarks of the hierarchical softmax."""
