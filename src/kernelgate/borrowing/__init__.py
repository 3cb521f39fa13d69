"""Watches a project's own tests and programs, and borrows their calls and references for cases."""
