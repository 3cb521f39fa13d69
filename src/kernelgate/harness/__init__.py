"""Imports and calls a project's code on a worker, copies its inputs, and tracks whose code is running."""
