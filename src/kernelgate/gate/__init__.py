"""Judges a change against its merge base: plans what must be shown, runs both sides, and has the results judged."""
