"""Faults from public commits, restated in new code. Each kernel is faulty unless it is given `mended=True`."""
