"""Build the history site from the store."""

import argparse
from pathlib import Path

from .options import add_branch_option, add_store_option, state_folder, store_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_option(parser)
    add_branch_option(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: a folder `dashboard` beside the store, or in .kernelgate"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..report import site
    from ..report.terminal import open_console, plain
    from ..run.outputs import require_own
    from ..store import files, history

    store = store_of(arguments)
    beside = state_folder() if files.is_remote(store) else store.parent
    past, folder = history.load(store, Path.cwd(), arguments.branch), (arguments.out or beside / "dashboard").resolve()
    require_own(folder, ["index.html"])
    for name, text in site.pages(past):
        files.write(folder / name, text.encode(), durable=False)
    console = open_console()
    for line in (
        *past.remarks,
        f"{len(past.cases):,} cases in {len(past.moments):,} runs",
        f"Site: {folder / 'index.html'}",
    ):
        console.print(plain(line), soft_wrap=True)
    return 0
