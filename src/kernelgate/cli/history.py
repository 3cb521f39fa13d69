"""Show one case's history."""

import argparse

from ..errors import UsageError, suggest
from .options import add_store_option, store_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="a case's id, or a part that only it has")
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..report.case_history import print_history
    from ..store import history

    past = history.load(store_of(arguments))
    ids = sorted({case.id for case in past.cases})
    matching = [arguments.case] if arguments.case in ids else [each for each in ids if arguments.case in each]
    if not matching:
        raise UsageError(f"the store has no case {arguments.case!r}; {suggest(arguments.case, ids)}")
    if len(matching) > 1:
        raise UsageError(f"{len(matching)} cases match {arguments.case!r}, such as {', '.join(matching[:3])}")
    print_history(past, [case for case in past.cases if case.id == matching[0]])
    return 0
