"""Reads CSV files as spreadsheets save them, and writes CSV that a spreadsheet can safely open."""

import csv
import datetime
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import charset_normalizer
from dateutil import parser as dates

DateOrder = Literal["dmy", "mdy"]

# Unicode, and the code page of Excel in the West. A table has too few letters to tell one code page from another:
# given a free choice, the library reads "µs" from Excel as Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_LINES_BEFORE_THE_HEADER = 30
_DELIMITERS = ",;\t|"
# The start of a cell that a spreadsheet would run as a formula.
_FORMULA = re.compile(r"'*[\s]*[=+\-@]|[\t\r]")
# A number, or a row of numbers that was split at the wrong delimiter.
_NUMBERS = re.compile(r"[\d\s.,;|+-]+(e[+-]?\d+)?", re.IGNORECASE)
_LAST_MARK_OF_A_NUMBER = re.compile(r"([.,])\d*(e[+-]?\d+)?$", re.IGNORECASE)
_NUMERIC_DATE = re.compile(r"(?P<first>\d{1,2})(?P<separator>[/.-])(?P<second>\d{1,2})(?P=separator)\d{2,4}\b")
_SPREADSHEET_EPOCH = datetime.datetime(1899, 12, 30)
# The full-width forms of ASCII that East Asian keyboards type, and the spaces that do not break or are full-width.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | dict.fromkeys((0xA0, 0x202F, 0x3000), 0x20)


class BadContent(Exception):
    """A file's contents cannot be imported. The caller adds the file's name to the message."""


class _Header(NamedTuple):
    """One line of a file, read as the table's header."""

    line_index: int
    delimiter: str
    names: list[str]


_NO_HEADER = _Header(0, ",", [])


def decode(data: bytes) -> str:
    """Decode a file that was saved as Unicode or as Windows-1252. Raise BadContent if it is neither."""
    # With no sample to score, the first encoding that fits wins. Scores take valid UTF-8 with "×" for Windows-1252.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0).best()
    if match is None:
        raise BadContent("is not text in a known encoding; save it as UTF-8")
    return str(match)


def normalise_unicode(text: str) -> str:
    """Return a text with its accents composed, and with ASCII in place of full-width letters and special spaces.

    NFKC would also rewrite signs that people mean, such as `µ` and `²`, and so change the ids of their cases.
    """
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_TO_ASCII))


def read_rows(text: str, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Parse a table that must have the given columns, and return each row's line number and its cells by column.

    The delimiter is detected, and any lines above the header are skipped.
    """
    lines = io.StringIO(text, newline="").readlines()
    header = _find_header_with_columns(columns, lines)
    missing = [name for name in columns if name not in header.names]
    if missing:
        raise BadContent(f"no header has the columns {', '.join(missing)}")
    rows = _read_rows_below(header, lines, columns)
    return [(line, dict(zip(header.names, cells, strict=False))) for line, cells in rows]


def has_any_column(text: str, columns: Collection[str]) -> bool:
    """Return whether one of the first lines of a CSV text names any of the given columns."""
    lines = list(itertools.islice(io.StringIO(text, newline=""), _LINES_BEFORE_THE_HEADER))
    return not set(columns).isdisjoint(_find_header_with_columns(columns, lines).names)


def read_table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Parse a table whose columns are not known, and return their names, and each row's line number and cells.

    The first name may be empty, as pandas leaves it above the numbers of the rows.
    """
    lines = io.StringIO(text, newline="").readlines()
    header = _find_widest_header(lines)
    names = list(header.names)
    while names and not names[-1]:
        names.pop()
    if _count_filled(names) < 2 or not all(names[1:]):
        raise BadContent("is neither JSON nor a table with a name above each of two or more columns")
    rows = _read_rows_below(header._replace(names=names), lines, names)
    return names, [(line, cells[: len(names)]) for line, cells in rows]


def is_missing(cell: str) -> bool:
    """Return whether a cell stands for a measurement without a result: it is empty, NaN, infinite or an error value."""
    return cell.lower() in ("", "nan", "inf", "#n/a", "#num!")


def _find_header_with_columns(columns: Collection[str], lines: Sequence[str]) -> _Header:
    """Return the line and the delimiter that give the most of the wanted columns, with all names in snake case."""
    candidates = []
    for index, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER]):
        for delimiter in _DELIMITERS:
            cells = map(normalise_unicode, line.split(delimiter))
            names = [re.sub(r"[\s-]+", "_", cell.strip(' \t\r\n"').lower()) for cell in cells]
            candidates.append(_Header(index, delimiter, names))
    return max(candidates, key=lambda header: len(set(columns) & set(header.names)), default=_NO_HEADER)


def _find_widest_header(lines: Sequence[str]) -> _Header:
    """Return the line and the delimiter that give the most filled cells, among lines that begin with no number."""
    candidates = []
    for index, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER]):
        for delimiter in reversed(_DELIMITERS):
            try:
                names = _clean_cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            except csv.Error as error:
                raise BadContent(str(error)) from None
            if not (names and _NUMBERS.fullmatch(names[0])):
                candidates.append(_Header(index, delimiter, names))
    return max(candidates, key=lambda header: _count_filled(header.names), default=_NO_HEADER)


def _count_filled(cells: Iterable[str]) -> int:
    """Return the number of cells that are not empty."""
    return sum(1 for cell in cells if cell)


def _read_rows_below(header: _Header, lines: Sequence[str], required: Collection[str]) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each row below a header, skipping empty rows and repeated headers.

    Raise BadContent if a row is wider than the header, or too short to have all the `required` columns.
    """
    header_line = header.line_index + 1
    for name in required:
        if header.names.count(name) > 1:
            raise BadContent(f"line {header_line}: the column {name} is there twice")
    lower_names = [name.lower() for name in header.names]
    fewest_cells = max(map(header.names.index, required)) + 1
    reader = csv.reader(lines[header_line:], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in map(_clean_cells, reader):
            line = header_line + reader.line_num
            if not any(cells) or [cell.lower() for cell in cells] == lower_names:
                continue
            if any(cells[len(header.names) :]) or len(cells) < fewest_cells:
                raise BadContent(f"line {line}: expected {len(header.names)} cells, got {len(cells)}")
            rows.append((line, cells))
    except csv.Error as error:
        raise BadContent(f"line {header_line + reader.line_num}: {error}") from None
    return rows


def _clean_cells(cells: Iterable[str]) -> list[str]:
    """Normalise each cell's Unicode, and strip its whitespace and any apostrophe that kept it from being a formula."""
    return [_unescape_formula(normalise_unicode(cell).strip()) for cell in cells]


def make_number_parser(cells: Iterable[str]) -> Callable[[str], float]:
    """Return a function that parses a file's numbers, whose decimal mark is worked out from all of its `cells`."""
    thousands_mark = "." if _find_decimal_mark(cells) == "," else ","

    def parse_number(cell: str) -> float:
        """Return a cell's number. Raise ValueError if it is malformed, negative or not finite."""
        cell = _remove_digit_spacing(cell)
        if thousands_mark in cell and not re.fullmatch(rf"\d{{1,3}}(\{thousands_mark}\d{{3}})+(\D\d*)?", cell):
            raise ValueError(cell)
        value = float(cell.replace(thousands_mark, "").replace(",", "."))
        if not 0 <= value < math.inf:
            raise ValueError(cell)
        return value

    return parse_number


def _find_decimal_mark(cells: Iterable[str]) -> str:
    """Return "." or ",", whichever marks the decimals in these numbers. Raise BadContent if that is unclear."""
    numbers = [_remove_digit_spacing(cell) for cell in cells]
    marks = set()
    for number in numbers:
        match = _LAST_MARK_OF_A_NUMBER.search(number)
        if match and not _may_be_grouped_integer(number):
            marks.add(match[1])
    if len(marks) > 1:
        raise BadContent("some numbers have a decimal point and others a decimal comma; use one of them")
    if marks:
        return marks.pop()
    for number in numbers:
        if "," in number:
            raise BadContent(
                f"the comma in {number!r} may mark decimals or thousands; save the numbers without grouping"
            )
    return "."


def _remove_digit_spacing(cell: str) -> str:
    """Remove the spaces and apostrophes that separate thousands in a number, as in `1 280` or `1'280`."""
    return re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", cell)  # noqa: RUF001


def _may_be_grouped_integer(cell: str) -> bool:
    """Return whether all the points or commas in a number could separate thousands, as in `1,280` or `1.280.000`."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", cell))


def make_time_parser(cells: Iterable[str], order: DateOrder | None) -> Callable[[str], datetime.datetime]:
    """Return a function that parses a file's dates and times.

    Whether the day or the month comes first is worked out from all of the file's `cells`, unless `order` says.
    """
    order = _find_date_order(cells, order)

    def parse_time(cell: str) -> datetime.datetime:
        """Return a cell's time in UTC, which is assumed if it has no zone. Raise ValueError without a whole date."""
        if re.fullmatch(r"\d{5}([.,]\d+)?", cell):  # days, as spreadsheets count them
            return _SPREADSHEET_EPOCH + datetime.timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
        is_day_first = order == "dmy" and bool(_NUMERIC_DATE.match(cell))
        # dateutil fills in what a date lacks, so it is asked twice with different defaults.
        parsed = dates.parse(cell, default=datetime.datetime(2001, 1, 1), dayfirst=is_day_first)
        if parsed != dates.parse(cell, default=datetime.datetime(2002, 2, 2), dayfirst=is_day_first):
            raise ValueError(cell)
        return to_naive_utc(parsed)

    return parse_time


def to_naive_utc(time: datetime.datetime) -> datetime.datetime:
    """Convert a time to UTC, and drop its zone. A time without a zone is returned as it is."""
    return time.astimezone(datetime.UTC).replace(tzinfo=None) if time.tzinfo else time


def _find_date_order(cells: Iterable[str], given: DateOrder | None) -> DateOrder | None:
    """Return whether dates such as 03/04/2025 have the day or the month first, or None if it makes no difference.

    Raise BadContent if the dates contradict each other or the `given` order, or if they leave the order open.
    """
    numeric_dates = [match for match in map(_NUMERIC_DATE.match, cells) if match]
    orders: set[DateOrder] = {given} if given else set()
    for date in numeric_dates:
        if int(date["first"]) > 12 or date["separator"] == ".":
            orders.add("dmy")
        if int(date["second"]) > 12:
            orders.add("mdy")
    if len(orders) > 1 and given:
        raise BadContent(f"not all dates are {given}")
    if len(orders) > 1:
        raise BadContent("some dates have the day first and others the month")
    if orders:
        return orders.pop()
    for date in numeric_dates:
        if int(date["first"]) != int(date["second"]):
            raise BadContent(
                f"the date {date[0]!r} may have its day or its month first; say which with --dates dmy or mdy"
            )
    return None


def write_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table as CSV text, with cells escaped that a spreadsheet would run as formulas."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe that kept a cell from being run as a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
