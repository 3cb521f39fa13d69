"""Runs and baselines ↔ files. docs/formats.md describes them."""
