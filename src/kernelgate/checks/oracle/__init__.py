"""The right answer to a call, and how far from it a sound kernel may be."""
