"""Turns a case into samples of its time, memory and work, on any backend."""
