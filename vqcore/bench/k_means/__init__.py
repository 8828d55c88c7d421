"""Benchmarks of Lloyd's iterations, of the seeding and of whole runs."""
