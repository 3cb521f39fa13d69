"""Gives every case and run its verdict. It is pure: it runs nothing, and reads no file and no message's text."""
