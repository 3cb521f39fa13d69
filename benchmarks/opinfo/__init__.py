"""Checks torch's own operators, each against itself, so that every alarm needs an explanation."""
