"""Spreads a project's tests and scripts over the workers, and turns the calls that they make into cases."""
