"""Finds and reads a project's manifest, and expands its grids into cases."""
