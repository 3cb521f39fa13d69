"""Chooses what a manifest lacks: more cases, and faults to plant."""
