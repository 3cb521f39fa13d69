"""Show one case's history."""

import argparse
from pathlib import Path

from ..errors import UsageError, suggest
from .options import add_branch_option, add_store_option, find_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate history` to its parser."""
    parser.add_argument("case", metavar="CASE", help="a case's id, or a part that only it has")
    add_store_option(parser)
    add_branch_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the stored history of the one case whose id is, or contains, the given text."""
    from ..report.case_history import print_history
    from ..store import history

    past = history.load(find_store(arguments), Path.cwd(), arguments.branch)
    ids = sorted({case.id for case in past.cases})
    if arguments.case in ids:
        matching = [arguments.case]
    else:
        matching = sorted({case.id for case in past.cases if arguments.case in case.id or arguments.case in case.name})
    if not matching:
        raise UsageError(f"the store has no case {arguments.case!r}; {suggest(arguments.case, ids)}")
    if len(matching) > 1:
        raise UsageError(f"{len(matching)} cases match {arguments.case!r}, such as {', '.join(matching[:3])}")
    print_history(past, matching[0])
    return 0
