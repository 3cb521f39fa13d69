"""Runs a case's kernel in many ways, and turns what goes wrong into findings.

A check is a module with a `check(trial)` that yields the faults it finds, or raises `NotApplicable`. To add one, list
it in `registry` and in `records.case.BUILT_IN_CHECKS`. `trial` calls the kernel, and `oracle` knows the right answer.
"""
