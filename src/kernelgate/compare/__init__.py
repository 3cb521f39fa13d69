"""Compares measurements, and gives a verdict on each metric. All its functions are pure."""
