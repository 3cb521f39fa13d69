"""Runs → console, Markdown and HTML. What they have in common is in `wording`, `overview` and `sweeps`."""
