"""Calls the kernel on behalf of the checks."""
