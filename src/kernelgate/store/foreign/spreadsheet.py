"""CSV as spreadsheets save it, and as they can safely open it."""

import codecs
import csv
import datetime
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from dateutil import parser as dates

DateOrder = Literal["dmy", "mdy"]

_LINES_BEFORE_THE_HEADER = 30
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
    candidates = [
        (
            start,
            delimiter,
            [re.sub(r"[\s-]+", "_", cell.strip(' \t\r\n\xa0"').lower()) for cell in line.split(delimiter)],
        )
        for start, line in enumerate(lines[:_LINES_BEFORE_THE_HEADER])
        for delimiter in ",;\t|"
    ]
    start, delimiter, header = max(candidates, key=lambda it: len(set(columns) & set(it[2])), default=(0, ",", []))
    if missing := [name for name in columns if name not in header]:
        raise BadContent(f"no header has the columns {', '.join(missing)}")
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise BadContent(f"line {start + 1}: the column {repeated[0]} is there twice")

    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        for cells in reader:
            line, cells = start + 1 + reader.line_num, [_unguarded(cell.strip()) for cell in cells]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            if any(cells[len(header) :]) or len(cells) <= max(map(header.index, columns)):
                raise BadContent(f"line {line}: expected {len(header)} cells, got {len(cells)}")
            rows.append((line, dict(zip(header, cells, strict=False))))
    except csv.Error as error:
        raise BadContent(f"line {start + 1 + reader.line_num}: {error}") from None
    return rows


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
