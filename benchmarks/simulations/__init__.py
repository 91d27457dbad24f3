"""Benchmarks of error rates, power and coverage, on simulations with a known truth."""
