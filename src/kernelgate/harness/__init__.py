"""Calls a project's code on a worker: imports it, makes and copies its inputs, and says who is to blame."""
