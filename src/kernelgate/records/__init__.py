"""The typed values that every other package passes around. Private: only their file formats are public."""
