"""The one judge of every command. It is pure: it runs nothing, and reads no file and no message's text."""
