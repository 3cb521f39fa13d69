"""Two revisions of a project → what the change between them can affect, and how it alters the gate. Runs no code."""
