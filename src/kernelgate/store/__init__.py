"""Reads and writes runs, baselines and the other stored files, which docs/formats.md describes."""
