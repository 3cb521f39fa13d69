"""A folder for `PYTHONPATH`, which holds only what the ranks of a test run as they start."""
