"""Finds what a manifest's cases miss: `explore` tries further cases, and `mutate` plants faults in the kernels."""
