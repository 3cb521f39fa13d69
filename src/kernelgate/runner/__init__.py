"""Gets tasks to worker processes and their results into pytest.

session (pytest on the driver) → pool (threads) → seat (a Ray actor on one GPU) → supervisor → process
"""
