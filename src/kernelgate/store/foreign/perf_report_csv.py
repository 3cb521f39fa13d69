"""Reads the CSV of `triton.testing.perf_report`: a row for each size, and a column for each line of the plot."""

import datetime
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...records.case import Params
from ...records.measurement import Summary
from ...records.run import Run
from .perf_report_columns import AMOUNTS, RATES, Column, ColumnRoles, assign_roles, parse_heading
from .points import Point, RunInfo, int_if_whole
from .spreadsheet import BadContent, is_missing, make_number_parser, normalise_unicode, read_table

_METHOD = "perf-report-csv"
# A gap, or what a spreadsheet shows for a formula that failed or a column that is too narrow.
_NO_SIZE = re.compile(r"|nan|n/a|#.{0,20}|err:\d+", re.IGNORECASE)


@dataclass(frozen=True)
class UserMetadata:
    """What the user supplies, since a `perf_report` file does not say it."""

    hardware: str | None = None
    date: datetime.datetime | None = None
    unit: str | None = None
    # The headings of the columns that hold sizes. Empty if they are to be worked out.
    sizes: Sequence[str] = ()


@dataclass
class PlotNames:
    """The names of one plot, its sizes and its lines, as they were spelled in earlier imports."""

    op: str
    sizes: set[str] = field(default_factory=set)
    providers: set[str] = field(default_factory=set)

    def add_case(self, params: Params) -> None:
        """Remember the names of the size parameters and the implementation in one imported benchmark case.

        Later imports of the same benchmark match their column headings with these names.
        """
        self.sizes |= params.keys() - {"provider", "per"}
        self.providers.add(params["provider"])


class KnownPlots:
    """The plots that have been imported, whose names a later file's headings are matched with."""

    def __init__(self) -> None:
        self._names_by_plot: dict[str, PlotNames] = {}

    def add_run(self, run: Run) -> None:
        """Remember the benchmark, size and implementation names in a run that was imported from Triton's CSV files.

        Later imports match their column headings with these names. Any other run is ignored.
        """
        if run.environment.method == _METHOD:
            for result in run.results:
                self._names_by_plot.setdefault(normalise_unicode(result.op), PlotNames(result.op)).add_case(
                    result.params
                )

    def find_or_add(self, plot: str) -> PlotNames:
        """Return the record of the size and implementation names that earlier imports of the benchmark `plot` used.

        For a new benchmark, an empty record is created and kept.
        """
        plot = normalise_unicode(plot)
        return self._names_by_plot.setdefault(plot, PlotNames(plot))


def read(text: str, names: PlotNames, given: UserMetadata, remarks: list[str]) -> Iterator[Point | None]:
    """Parse a CSV from Triton's `perf_report`, and yield a measurement for each implementation and row of input sizes.

    None is yielded for a cell without a result. `given` holds what the user supplied, such as the GPU and the date.
    `names` holds the spellings of earlier imports, and gains this file's. `remarks` gets a sentence if columns had been
    moved or added.
    """
    header, rows = read_table(text)
    if not (given.hardware and given.date):
        raise BadContent("as perf_report's CSV, it names no GPU and no date; give them with --gpu and --date")
    if not rows:
        return
    columns = [Column(index, name, tuple(cells[index] for _, cells in rows)) for index, name in enumerate(header)]
    roles = assign_roles(columns, [normalise_unicode(name) for name in given.sizes], names.sizes)
    if not roles.is_as_triton_writes:
        remarks.append(_describe_roles(names.op, roles))

    size_names = _respell([column.heading for column in roles.sizes], names.sizes)
    providers_and_units = [parse_heading(column.heading, given.unit) for column in roles.results]
    providers = _respell([provider for provider, _ in providers_and_units], names.providers)
    parse_number = make_number_parser(cell for column in roles.results for cell in column.cells)
    run_info = RunInfo(given.date, given.hardware, _METHOD, versions=())
    for column, provider, (_, unit) in zip(roles.results, providers, providers_and_units, strict=True):
        for line, cells in rows:
            sizes = {name: cells[size.index] for name, size in zip(size_names, roles.sizes, strict=True)}
            params = _parse_sizes(sizes, parse_number, line)
            figure = _parse_figure(cells[column.index], parse_number, f"line {line}: {column.heading}")
            if not figure:  # benchmarks give 0 for a line that cannot run
                yield None
                continue
            params["provider"] = provider
            if unit in RATES:
                params["per"] = RATES[unit]
                metric, value = "wall_us", 1e6 / figure
            else:
                metric, scale = AMOUNTS[unit]
                value = scale * figure
            names.add_case(params)
            yield Point(run_info, names.op, params, None, size_names[0], metric, Summary.exactly(value))


def _describe_roles(plot: str, roles: ColumnRoles) -> str:
    """Return a sentence that says which of a plot's columns were taken for sizes, and which were ignored."""
    text = f"{plot}: the sizes are {', '.join(column.heading for column in roles.sizes)}"
    if roles.ignored:
        headings = [column.heading or f"column {column.index + 1}" for column in roles.ignored]
        text += f"; ignored: {', '.join(headings)}"
    return f"{text}. --sizes names others."


def _respell(names: Sequence[str], known: Collection[str]) -> list[str]:
    """Return the names, each in the spelling of the one known name that differs from it only in letter case.

    Names that the file itself tells apart by their case, such as `n` and `N`, stay as they are.
    """
    respelled = []
    for name in names:
        matches = [other for other in known if normalise_unicode(other).casefold() == name.casefold()]
        has_namesake = any(other != name and other.casefold() == name.casefold() for other in names)
        respelled.append(matches[0] if len(matches) == 1 and not has_namesake else name)
    return respelled


def _parse_figure(cell: str, parse_number: Callable[[str], float], place: str) -> float:
    """Return the number in a result's cell, or 0 if it is missing. Otherwise raise BadContent, naming `place`."""
    try:
        return 0 if is_missing(cell) else parse_number(cell)
    except ValueError:
        raise BadContent(f"{place}: expected a number that is not negative, got {cell!r:.80}") from None


def _parse_sizes(cells: Mapping[str, str], parse_number: Callable[[str], float], line: int) -> Params:
    """Parse a row's sizes into a number, boolean or string for each name. Raise BadContent if one is missing."""
    params: Params = {}
    for name, cell in cells.items():
        if _NO_SIZE.fullmatch(cell):
            problem = f"{name} is {repr(cell) if cell else 'empty'}, which is no size"
            raise BadContent(f"line {line}: {problem}; if that column holds none, name the sizes with --sizes")
        try:
            params[name] = int_if_whole(parse_number(cell))
        except ValueError:
            params[name] = {"true": True, "false": False}.get(cell.lower(), cell.removeprefix("torch."))
    return params
