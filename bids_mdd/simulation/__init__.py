"""Simulated cohorts for the demo, tests and benchmarks."""
