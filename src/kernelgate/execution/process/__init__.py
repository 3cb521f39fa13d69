"""Starts, watches and ends the worker processes of one device."""
