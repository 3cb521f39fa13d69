"""CSV as spreadsheets save it, and as they can safely open it."""

import codecs
import csv
import datetime
import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from dateutil import parser as dates

DateOrder = Literal["dmy", "mdy"]

_LINES_BEFORE_THE_HEADER = 30
_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"'*[\s]*[=+\-@]|[\t\r]")
_NUMERIC_DATE = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_SPREADSHEET_EPOCH = datetime.datetime(1899, 12, 30)


class BadContent(Exception):
    """The caller adds the file's name."""


def decode(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_rows(text: str, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and cells, from below the first line that names these columns."""
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter, header = _header_naming(columns, lines)
    if missing := [name for name in columns if name not in header]:
        raise BadContent(f"no header has the columns {', '.join(missing)}")
    rows = _rows_below(lines, start, delimiter, header, columns)
    return [(line, dict(zip(header, cells, strict=False))) for line, cells in rows]


def names_any(text: str, columns: Collection[str]) -> bool:
    lines = list(itertools.islice(io.StringIO(text, newline=""), _LINES_BEFORE_THE_HEADER))
    return not set(columns).isdisjoint(_header_naming(columns, lines)[2])


def read_table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Give the header and the numbered rows of a table whose columns are not known. Its header is its widest line."""
    lines = io.StringIO(text, newline="").readlines()
    try:
        candidates = [
            (start, delimiter, _cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            for start, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER])
            for delimiter in reversed(_DELIMITERS)
        ]
    except csv.Error as error:
        raise BadContent(str(error)) from None
    worded = [
        it for it in candidates if not any(re.fullmatch(r"[\d\s.,;|+-]+(e[+-]?\d+)?", cell, re.I) for cell in it[2][:1])
    ]
    start, delimiter, header = max(worded, key=lambda it: sum(map(bool, it[2])), default=(0, ",", []))
    header = header[: sum(map(bool, header))]
    if len(header) < 2 or not all(header):
        raise BadContent("is neither JSON nor a table with a name above each of two or more columns")
    return header, [
        (line, cells[: len(header)]) for line, cells in _rows_below(lines, start, delimiter, header, header)
    ]


def is_missing(cell: str) -> bool:
    """Whether a cell stands for a point without a result."""
    return cell.lower() in ("", "nan", "inf", "#n/a", "#num!")


def _header_naming(columns: Collection[str], lines: Sequence[str]) -> tuple[int, str, list[str]]:
    candidates = [
        (
            start,
            delimiter,
            [re.sub(r"[\s-]+", "_", cell.strip(' \t\r\n\xa0"').lower()) for cell in line.split(delimiter)],
        )
        for start, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER])
        for delimiter in _DELIMITERS
    ]
    return max(candidates, key=lambda it: len(set(columns) & set(it[2])), default=(0, ",", []))


def _rows_below(
    lines: Sequence[str], start: int, delimiter: str, header: list[str], needed: Collection[str]
) -> list[tuple[int, list[str]]]:
    if repeated := [name for name in needed if header.count(name) > 1]:
        raise BadContent(f"line {start + 1}: the column {repeated[0]} is there twice")
    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    heading, fewest = [name.lower() for name in header], max(map(header.index, needed)) + 1
    try:
        for cells in map(_cells, reader):
            line = start + 1 + reader.line_num
            if not any(cells) or [cell.lower() for cell in cells] == heading:
                continue
            if any(cells[len(header) :]) or len(cells) < fewest:
                raise BadContent(f"line {line}: expected {len(header)} cells, got {len(cells)}")
            rows.append((line, cells))
    except csv.Error as error:
        raise BadContent(f"line {start + 1 + reader.line_num}: {error}") from None
    return rows


def _cells(raw: Iterable[str]) -> list[str]:
    return [_unguarded(cell.strip()) for cell in raw]


def number_reader(cells: Iterable[str]) -> Callable[[str], float]:
    """Whether a comma is a decimal mark is told from all of a file's numbers."""
    cells = [_without_spaces(cell) for cell in cells]
    marks = {
        match[1]
        for cell in cells
        if not _is_grouped(cell) and (match := re.search(r"([.,])\d*(e[+-]?\d+)?$", cell, re.I))
    }
    if len(marks) > 1:
        raise BadContent("some numbers have a decimal point and others a decimal comma; use one of them")
    if not marks and (unclear := next((cell for cell in cells if "," in cell), None)):
        raise BadContent(f"the comma in {unclear!r} may mark decimals or thousands; save the numbers without grouping")
    group = "." if marks == {","} else ","

    def read(cell: str) -> float:
        cell = _without_spaces(cell)
        if group in cell and not re.fullmatch(rf"\d{{1,3}}(\{group}\d{{3}})+(\D\d*)?", cell):
            raise ValueError(cell)
        value = float(cell.replace(group, "").replace(",", "."))
        if not 0 <= value < math.inf:
            raise ValueError(cell)
        return value

    return read


def time_reader(cells: Iterable[str], order: DateOrder | None) -> Callable[[str], datetime.datetime]:
    """Whether the day comes first is told from all of a file's dates. Times without a zone are taken for UTC."""
    numeric = [match for cell in cells if (match := _NUMERIC_DATE.match(cell))]
    evidence = {"dmy" for it in numeric if int(it[1]) > 12 or it[2] == "."} | {
        "mdy" for it in numeric if int(it[3]) > 12
    }
    evidence |= {order} if order else set()
    if len(evidence) > 1:
        raise BadContent(
            "some dates have the day first and others the month" if not order else f"not all dates are {order}"
        )
    if not evidence and (unclear := next((it[0] for it in numeric if int(it[1]) != int(it[3])), None)):
        raise BadContent(f"the date {unclear!r} may have its day or its month first; say which with --dates dmy or mdy")

    def read(cell: str) -> datetime.datetime:
        if re.fullmatch(r"\d{5}([.,]\d+)?", cell):  # days, as spreadsheets count them
            return _SPREADSHEET_EPOCH + datetime.timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
        day_first = evidence == {"dmy"} and bool(_NUMERIC_DATE.match(cell))
        # dateutil fills in what a date lacks, so it is asked twice with different defaults.
        one, other = (
            dates.parse(cell, default=datetime.datetime(*day), dayfirst=day_first)
            for day in ((2001, 1, 1), (2002, 2, 2))
        )
        if one != other:
            raise ValueError(cell)
        return one.astimezone(datetime.UTC).replace(tzinfo=None) if one.tzinfo else one

    return read


def write_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([f"'{it}" if isinstance(it, str) and _FORMULA.match(it) else it for it in row] for row in rows)
    return text.getvalue()


def _unguarded(cell: str) -> str:
    """Remove the apostrophe that kept a cell from being a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _without_spaces(cell: str) -> str:
    return re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", cell)  # noqa: RUF001


def _is_grouped(cell: str) -> bool:
    return bool(re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", cell))
