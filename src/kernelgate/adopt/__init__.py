"""Turns the tests that a project already has into a manifest."""
