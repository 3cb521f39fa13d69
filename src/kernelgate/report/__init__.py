"""Present runs and histories as console text, Markdown and HTML.

`formatting` turns numbers into text for all of them, and `overview`, `operators` and `problems` choose what they show.
"""
