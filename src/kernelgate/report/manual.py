"""Read the manual's section on each check, so that a report can link to it or carry it."""

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt
from markupsafe import Markup

from ..records.case import BUILT_IN_CHECKS, SHORTCUTS_CHECK


def find_checks_page() -> Path:
    """Return the path of docs/checks.md: inside the installed package, or else at the root of this checkout."""
    installed = Path(__file__).parents[1] / "docs" / "checks.md"
    return installed if installed.exists() else Path(__file__).parents[3] / "docs" / "checks.md"


def get_anchor(check: str) -> str:
    """Return the anchor of the section of docs/checks.md that explains a check."""
    return check if check in (*BUILT_IN_CHECKS, SHORTCUTS_CHECK) else "your-own-checks"


def read_section(anchor: str) -> str:
    """Return the Markdown of a section without its heading, or "" if there is none.

    Links become plain text, since the pages that they lead to do not travel with a report.
    """
    return re.sub(r"\[([^\]\n]+)\]\([^)\s]+\)", r"\1", _read_sections().get(anchor, "")).strip()


def render_section(anchor: str) -> Markup:
    """Return as HTML the section of the manual, docs/checks.md, that has this anchor, without its heading."""
    return Markup(MarkdownIt("commonmark", {"html": False}).enable("table").render(read_section(anchor)))


@functools.cache
def _read_sections() -> dict[str, str]:
    """Return the Markdown of each section of docs/checks.md by its anchor. An installation may lack the file."""
    path = find_checks_page()
    if not path.exists():
        return {}
    _, *parts = re.split(r"^## (.*)$", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    anchors = [heading.strip("`").lower().replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))
