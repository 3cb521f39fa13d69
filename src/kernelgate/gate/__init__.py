"""Judges a change against its merge base: the plan of what is owed, the runs that answer it, and the policy."""
