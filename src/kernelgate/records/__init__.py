"""Defines the typed values that the other packages pass around. Only their file formats are public."""
