"""Read the rows and numbers of a CSV file, as spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import charset_normalizer

from neuronscope.traces.errors import FileError, InputError
from neuronscope.traces.units import MIB

_MOST_TITLE_ROWS = 1000
_ENCODINGS = ("utf_8", "utf_16", "cp1252")
"""Excel writes these for "CSV UTF-8", for "Unicode text", and for plain "CSV" on a Western system."""


@dataclass(frozen=True)
class Sheet:
    """A table under its header."""

    header: list[str]
    """The columns' names are in lower case, with underscores between their words."""
    delimiter: str
    rows: Iterator[tuple[int, dict[str, str]]]
    """Each row has its line number, and its cells by column. The rows can be read once."""


def read_text(path: Path, max_bytes: int) -> str:
    """Read a file in one of the encodings that spreadsheets write."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise FileError(f"{path} is over the limit of {max_bytes // MIB} MiB. Split it.")
    # With no threshold, any encoding that decodes the file is a match. Valid UTF-8 is never anything else.
    matches = charset_normalizer.from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    if not matches or data.startswith(b"PK"):  # A workbook is a ZIP file, which starts with these bytes.
        raise FileError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save the sheet as CSV UTF-8.")
    return str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))


@lru_cache(maxsize=256)
def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", cell).lower()).strip("_")


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    """Tell a comment, or the fence around a table that was copied from Markdown.

    A spreadsheet's error, such as #N/A or ####, starts as a comment does, but its row must not be dropped.
    """
    is_error = re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cells[0].strip())
    is_too_wide = re.fullmatch(r"#{3,}", cells[0]) and not _is_blank(cells[1:])
    return cells[0].startswith(("#", "```")) and not is_error and not is_too_wide


def _numbered_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file (line {reader.line_num}: {error}). Save it as CSV.") from error


def _records(
    path: Path, rows: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, row in rows:
        if not _is_blank(row[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the header. Quote a cell that holds '{delimiter}'."
            )
        repeats_header = len(row) == len(header) and all(
            column_name(cell) == name for cell, name in zip(row, header, strict=True)
        )
        if not (_is_blank(row) or _is_comment(row) or repeats_header):
            yield line, {name: cell.strip() for name, cell in zip(header, row, strict=False)}


def find_sheet(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """Find the table below any title rows. The separator is whichever one reveals a header."""
    for delimiter in ",;\t|":
        rows = _numbered_rows(path, text, delimiter)
        for _, row in islice(rows, _MOST_TITLE_ROWS):
            header = [column_name(cell) for cell in row]
            if is_header(header):
                return Sheet(header, delimiter, _records(path, rows, header, delimiter))
    return None


def bare_number(cell: str) -> str:
    """Remove the spaces or apostrophes that group thousands. Full-width digits become plain ones."""
    return re.sub(r"[\s'\u2019]", "", unicodedata.normalize("NFKC", cell))


def _evident_decimal_mark(cell: str) -> str | None:
    """Return the decimal mark that one number implies. One with no mark, or like 1,234, implies none."""
    marks: list[str] = re.findall(r"[.,]", cell)
    if not marks or re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        return None
    if marks.count(marks[-1]) > 1:  # Only the mark for thousands can come twice.
        return "," if marks[-1] == "." else "."
    return marks[-1]


def evident_decimal_marks(cells: Iterable[str]) -> set[str]:
    return {mark for mark in map(_evident_decimal_mark, cells) if mark is not None}


def unclear_mark(path: Path, line: int, cell: str) -> InputError:
    mark = "comma" if "," in cell else "point"
    return InputError(
        f"{path}, line {line}: it is not clear whether the {mark} in {cell} marks decimals or thousands. "
        "Write every number with no other separator than a decimal point, in a file with commas between its cells."
    )


def decimal_mark(path: Path, cells: Iterable[tuple[int, str]], marks_in_doubt: str = ",") -> str:
    """Return the decimal mark of some cells, given with their lines.

    If any has one of `marks_in_doubt`, the cells together must settle its meaning.
    """
    marked = [(line, cell) for line, cell in cells if "," in cell or "." in cell]
    marks = evident_decimal_marks(cell for _, cell in marked)
    if len(marks) == 1:
        return marks.pop()
    for mark in marks_in_doubt:
        for line, cell in marked:
            if mark in cell:
                raise unclear_mark(path, line, cell)
    return "."


def number(cell: str, decimal_mark: str) -> float:
    """Return the number in a cell, or NaN if it holds none."""
    whole, _, fraction = cell.partition(decimal_mark)
    if re.fullmatch(r"\d{1,3}([.,]\d{2,3})*[.,]\d{3}", whole):
        whole = re.sub(r"[.,]", "", whole)
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return math.nan
