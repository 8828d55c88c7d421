"""Benchmarks of the ops beside their peers. The harness is here, and each feature is a folder."""
