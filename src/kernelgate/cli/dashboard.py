"""Build the history site from the store."""

import argparse
from pathlib import Path

from .options import add_branch_option, add_store_option, find_state_folder, find_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate dashboard` to its parser."""
    add_store_option(parser)
    add_branch_option(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: a folder `dashboard` beside the store, or in .kernelgate"
    )


def run(arguments: argparse.Namespace) -> int:
    """Write the HTML pages of the store's history into the --out folder, and print where they are."""
    from ..report import site
    from ..report.terminal import open_console, safe_text
    from ..run.outputs import require_safe_to_overwrite
    from ..store import files, history

    store = find_store(arguments)
    default_parent = find_state_folder() if files.is_remote(store) else store.parent
    past = history.load(store, Path.cwd(), arguments.branch)
    folder = (arguments.out or default_parent / "dashboard").resolve()
    require_safe_to_overwrite(folder, ["index.html"])
    for name, text in site.render_pages(past):
        files.write(folder / name, text.encode(), durable=False)
    console = open_console()
    counts = f"{len(past.cases):,} cases in {len(past.moments):,} runs"
    for line in (*past.remarks, counts, f"Site: {folder / 'index.html'}"):
        console.print(safe_text(line), soft_wrap=True)
    return 0
