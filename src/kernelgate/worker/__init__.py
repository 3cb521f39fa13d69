"""Answers the driver's requests, in the process that holds the device."""
