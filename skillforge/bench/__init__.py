"""Benchmarks of speed and of credit rules."""
