"""Finds the reference in a test: the steps from an operator's inputs to the tensor that its result is compared with."""
