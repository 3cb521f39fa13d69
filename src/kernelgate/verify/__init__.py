"""Implements `kernelgate verify`, which judges candidates against a problem, with no manifest."""
