"""Shortens text for a reader, always with a mark and never inside a number."""

import re

MARK = "…"
_LONGEST_WORD = 24
# A number, with any sign, separators and exponent, at the end of a text.
_TRAILING_NUMBER = re.compile(r"[-+]?\d[\d,.]*(?:[eE][-+]?\d*)?$")
# What a cut may leave of a number at the start of a text.
_LEADING_NUMBER = re.compile(r"^[-+\d,.eE]+")


def shorten(text: str, limit: int) -> str:
    """Return the text if it has at most `limit` characters, and else its first whole words followed by " …".

    A long word, such as a test's id, is cut too, before any number that the cut would split.
    """
    if len(text) <= limit:
        return text
    room = max(limit - len(MARK) - 1, 0)
    whole_words = re.match(r"(.*\S)\s", text[: room + 1], re.DOTALL)
    if whole_words and len(whole_words[1]) >= room - _LONGEST_WORD:
        return f"{whole_words[1]} {MARK}"
    return _TRAILING_NUMBER.sub("", text[:room]) + MARK


def keep_end(text: str, limit: int) -> str:
    """Return the text if it has at most `limit` characters, and else "… " followed by its last whole words."""
    if len(text) <= limit:
        return text
    end = text[len(text) - limit + len(MARK) :]
    _, *whole_words = re.split(r"\s+", end, maxsplit=1)
    if whole_words:
        return f"{MARK} {whole_words[0]}"
    return MARK + _LEADING_NUMBER.sub("", end)


def first_line(text: str) -> str:
    """Return the first line of a text, which is empty if the text is."""
    return text.partition("\n")[0]


def join_some(names: list[str], limit: int) -> str:
    """Join the first `limit` names with commas, and count the rest, as in "a, b and 3 more"."""
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
