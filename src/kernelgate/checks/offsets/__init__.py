"""The `offsets` check: finds up to which size a kernel's addresses and grid are safe, with no large tensor.

`dimensions` says in which ways a case can grow, `dry_run` makes one call of a grown case, and `search` finds where each
dimension stops being safe. `judging/safe_sizes.py` turns that into a verdict.
"""
