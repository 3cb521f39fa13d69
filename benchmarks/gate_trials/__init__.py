"""The gate on a GPU: its false alarms, the planted regressions that it catches, and its duration."""
