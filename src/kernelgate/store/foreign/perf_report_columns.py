"""Works out which columns of a `perf_report` CSV hold sizes, which hold results, and in what unit.

Triton writes the sizes first and then the results, but a spreadsheet's user may move columns and add others.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...records.case import is_dtype_key
from ...records.metrics import MetricName
from .spreadsheet import BadContent, is_missing

# By unit: kernelgate's metric, and the factor to that metric's unit.
AMOUNTS: dict[str, tuple[MetricName, float]] = {
    **dict.fromkeys(("us", "µs", "μs", "microseconds"), ("wall_us", 1)),
    **dict.fromkeys(("ms", "milliseconds"), ("wall_us", 1e3)),
    **dict.fromkeys(("s", "sec", "seconds"), ("wall_us", 1e6)),
    **dict.fromkeys(("mb", "mib"), ("peak_bytes", 1 << 20)),
    **dict.fromkeys(("gb", "gib"), ("peak_bytes", 1 << 30)),
}
# A rate is kept as the time that this much work takes, so that more is worse, as for every other figure.
RATES = {
    **dict.fromkeys(("gb/s", "gbps"), "GB"),
    **dict.fromkeys(("tb/s", "tbps"), "TB"),
    **dict.fromkeys(("gflops", "gflop/s", "gflops/s"), "GFLOP"),
    **dict.fromkeys(("tflops", "tflop/s", "tflops/s"), "TFLOP"),
}

# A line's name and, in brackets, the plot's y label. That holds the unit, and may have brackets of its own.
_LABELLED_HEADING = re.compile(r"(?P<name>.+?)\s*\((?P<label>(?:[^()]|\([^()]*\))*)\)")
# A number with a fractional part that is not zero.
_FRACTION = re.compile(r"-?[\d\s.,]*[.,]0*[1-9]\d*(e.*)?", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"\d{1,3}([\s.,']\d{3})+([.,]0*)?|\d+([.,]0*)?")
# Sizes that people choose, such as a dropout of 0.25, have fewer digits than measured figures.
_MEASURED_FIGURE = re.compile(r"\d+[.,]\d{3,}[1-9]\d*|\d+[.,]\d\d[1-9]0+")
_REMARKS_HEADING = re.compile(r"(note|remark|comment)s?", re.IGNORECASE)
_ROW_NUMBERS_HEADING = re.compile(r"|#|no\.?|id|index|row|unnamed: 0", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """One column of a table: its position from 0, its heading and its cells."""

    index: int
    heading: str
    cells: tuple[str, ...]

    @property
    def has_unit_label(self) -> bool:
        """Return whether the heading ends in brackets that hold a unit or nothing, as in "Triton (ms)" or "Triton ()".

        That is how Triton's `perf_report` heads a column of results.
        """
        match = _LABELLED_HEADING.fullmatch(self.heading)
        return bool(match and (not match["label"] or _find_unit(match["label"])))

    @property
    def has_gap(self) -> bool:
        """Return whether some cell is empty, NaN or an error value."""
        return any(map(is_missing, self.cells))

    @property
    def has_fraction(self) -> bool:
        """Return whether some cell is a number that is not whole."""
        return any(map(_FRACTION.fullmatch, self.cells))

    @property
    def is_whole_numbers(self) -> bool:
        """Return whether every cell is a whole number."""
        return all(map(_WHOLE_NUMBER.fullmatch, self.cells))

    @property
    def is_text(self) -> bool:
        """Return whether the column has a filled cell, and no number."""
        filled = [cell for cell in self.cells if not is_missing(cell)]
        return bool(filled) and not any(_FRACTION.fullmatch(cell) or _WHOLE_NUMBER.fullmatch(cell) for cell in filled)

    @property
    def is_annotation(self) -> bool:
        """Return whether the heading announces remarks, or the column is blank or only numbers the rows."""
        if _REMARKS_HEADING.fullmatch(self.heading) or not (any(self.cells) or self.has_unit_label):
            return True
        counts = [tuple(str(first + row) for row in range(len(self.cells))) for first in (0, 1)]
        return bool(_ROW_NUMBERS_HEADING.fullmatch(self.heading)) and self.cells in counts


@dataclass(frozen=True)
class ColumnRoles:
    """The columns of a table, divided by what they hold."""

    sizes: list[Column]
    results: list[Column]
    ignored: list[Column]

    @property
    def is_as_triton_writes(self) -> bool:
        """Return whether a benchmark table is laid out as Triton saves it: only input sizes and then results."""
        return not self.ignored and self.sizes[-1].index < self.results[0].index


def assign_roles(columns: Sequence[Column], given_sizes: Sequence[str], stored_sizes: Collection[str]) -> ColumnRoles:
    """Divide a Triton benchmark CSV's columns into input sizes, measured results and columns to ignore.

    `given_sizes` are the headings that the user named as sizes, and `stored_sizes` those that earlier imports of the
    same benchmark had. Raise BadContent if the columns cannot be told apart.
    """
    sizes = [_find_named_column(columns, name) for name in given_sizes]
    candidates = [column for column in columns if column not in sizes and not column.is_annotation]
    if not sizes and len(candidates) < 2:
        candidates = list(columns)
    stored = {name.casefold() for name in stored_sizes}

    results = _find_labelled_results(candidates, may_hold_sizes=not sizes)
    if not results and sizes:
        results = [column for column in candidates if not column.is_text]
    elif not results:
        results = _find_unlabelled_results(candidates, stored)
    sizes = sizes or _find_sizes(candidates, results, stored)
    if not sizes or not results:
        raise BadContent("needs a column of sizes and one of results; name the sizes with --sizes")
    ignored = [column for column in columns if column not in sizes and column not in results]
    if any(not column.heading for column in (*sizes, *results)):
        raise BadContent("is neither JSON nor a table with a name above each of two or more columns")
    return ColumnRoles(sizes, results, ignored)


def _find_named_column(columns: Sequence[Column], name: str) -> Column:
    """Return the column with this heading, in any letter case if none has it exactly. Raise BadContent if none has."""
    matches = [column for column in columns if column.heading.casefold() == name.casefold()]
    if not matches:
        raise BadContent(f"--sizes: it has no column {name!r:.80}")
    return max(matches, key=lambda column: column.heading == name)


def _find_labelled_results(columns: Sequence[Column], may_hold_sizes: bool) -> list[Column]:
    """Return the columns of a benchmark CSV that hold measured results, by the units in headings like "Triton (ms)".

    All results have the same unit. So if `may_hold_sizes` says that input sizes may be among `columns`, a size with a
    unit, such as `buffer (MB)`, is known by being alone with it. The list is empty if no result has a unit.
    """
    labelled = [column for column in columns if column.has_unit_label]
    if not labelled or not may_hold_sizes:
        return labelled
    labels = [column.heading.casefold().rpartition("(")[2] for column in labelled]
    alone = [column for column, label in zip(labelled, labels, strict=True) if labels.count(label) == 1]
    if len(labelled) == len(columns):
        size = next((column for column in alone if column.is_whole_numbers), (alone or labelled)[0])
        return [column for column in labelled if column != size]
    if columns[0] in alone and columns[0].is_whole_numbers and any(column.has_fraction for column in columns):
        return labelled[1:]
    return labelled


def _find_unlabelled_results(columns: Sequence[Column], stored_sizes: Collection[str]) -> list[Column]:
    """Guess which columns of a benchmark CSV hold measured results, and not input sizes, when no heading has a unit.

    In Triton's order, the results begin at the first column, other than the leftmost, with a fraction or a missing
    value. `stored_sizes` are the headings that earlier imports took for sizes. Raise BadContent if there are two ways
    to read the columns.
    """
    numeric = [column for column in columns if not column.is_text]
    by_values = [column for column in numeric if column.has_fraction or column.has_gap]
    first_result = next((column for column in by_values if column != columns[0]), None)
    by_position = numeric[numeric.index(first_result) :] if first_result else numeric[-1:]

    is_first_measured = any(map(_MEASURED_FIGURE.fullmatch, columns[0].cells))
    could_be_sizes = [column for column in numeric if column not in by_values and _is_never_zero(column)]
    if stored_sizes and set(stored_sizes) <= {column.heading.casefold() for column in columns}:
        unknown = [column for column in numeric if column.heading.casefold() not in stored_sizes]
        # Whole numbers before the results are a size that the plot has gained.
        return [column for column in unknown if column in by_position or column in by_values]
    if is_first_measured and len(by_values) < len(columns):
        return by_values
    doubtful = [column for column in could_be_sizes if column in by_position]
    if by_values and doubtful:
        problem = f"the column {doubtful[0].heading!r:.80} may hold sizes or results"
        raise BadContent(f"{problem}; name the sizes with --sizes")
    return by_position


def _is_never_zero(column: Column) -> bool:
    """Return whether no cell of a column of numbers is 0, which benchmarks give for a line that cannot run."""
    return all(re.search("[1-9]", cell) for cell in column.cells)


def _find_sizes(columns: Sequence[Column], results: Sequence[Column], stored_sizes: Collection[str]) -> list[Column]:
    """Return the columns of a benchmark CSV that hold input sizes, given those that hold the measured `results`.

    They are all before the first result, and those after it that look like sizes or without which some rows cannot be
    told apart. If the file has all the `stored_sizes`, the size headings of earlier imports, those replace the guess.
    """
    if not results:
        return []
    sizes = [column for column in columns if column.index < results[0].index]
    moved = [column for column in columns if column not in sizes and column not in results]
    if stored_sizes and set(stored_sizes) <= {column.heading.casefold() for column in columns}:
        sizes += [column for column in moved if column.heading.casefold() in stored_sizes]
    else:
        sizes += _find_moved_sizes(moved)
    for column in moved:
        if not column.has_gap and _count_distinct_rows([*sizes, column]) > _count_distinct_rows(sizes):
            sizes.append(column)
    return sorted(sizes, key=lambda column: column.index)


def _find_moved_sizes(columns: Sequence[Column]) -> list[Column]:
    """Return those of a benchmark CSV's leftover columns that look like input sizes moved behind the results.

    They hold whole numbers, booleans or dtypes, or stand just before such a column, and have no missing cell.
    """
    sizes: list[Column] = []
    for column in reversed(columns):
        is_boolean = all(cell.lower() in ("true", "false") for cell in column.cells)
        is_before_size = bool(sizes) and sizes[-1].index == column.index + 1
        looks_like_size = column.is_whole_numbers or is_boolean or is_dtype_key(column.heading.lower())
        if not column.has_gap and (looks_like_size or is_before_size):
            sizes.append(column)
    return sizes


def _count_distinct_rows(columns: Sequence[Column]) -> int:
    """Return how many different rows these columns make."""
    return len(set(zip(*(column.cells for column in columns), strict=True)))


def parse_heading(heading: str, given_unit: str | None) -> tuple[str, str]:
    """Split a heading such as `Triton (ms)` into the provider's name and the unit, which defaults to `given_unit`."""
    match = _LABELLED_HEADING.fullmatch(heading)
    if match and (own_unit := _find_unit(match["label"])):
        return match["name"], own_unit
    unit = _find_unit(given_unit or "")
    if not unit:
        known = "s, ms, us, MB, GB, GB/s, TB/s, GFLOPS or TFLOPS"
        raise BadContent(f"the column {heading!r:.80} names no known unit; give --unit, as {known}")
    if match and not match["label"]:
        return match["name"], unit
    return heading, unit


def _find_unit(label: str) -> str | None:
    """Return the last word of an axis label that is a known unit, in lower case, or None."""
    words = re.findall(r"[\w/]+", label.lower())
    return next((word for word in reversed(words) if word in AMOUNTS or word in RATES), None)
