"""Measurements and results → verdicts. Pure functions."""
