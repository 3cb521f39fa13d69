"""A case → findings.

A check is a module with a `check(trial)` that yields findings. Add one by listing it in `registry`.
"""
