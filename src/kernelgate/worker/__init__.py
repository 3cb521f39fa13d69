"""Answers requests in the process that holds the device."""
