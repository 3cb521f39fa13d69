"""Extracts the reference from a test: the steps from an operator's inputs to the tensor that the test expects.

`tape` records the test's steps. `expected` finds what a result is compared with, and `input_matching` finds the
operator's inputs among that tensor's ancestors, both with the help of `index_maps`. `extraction` keeps the steps
between the two.
"""
