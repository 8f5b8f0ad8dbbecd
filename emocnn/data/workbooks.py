"""Sparse readers of .xlsx, .ods and .xls workbooks: memory is proportional to non-empty cells.

Readers that return a dense grid need gigabytes for one cell in the last row and column.
"""

import io
import posixpath
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

from emocnn.data.cells import format_cell
from emocnn.errors import CorpusError

_MAX_ROWS, _MAX_COLUMNS = 2**20, 2**14
_BUILTIN_TIME_FORMAT_IDS = {*range(14, 23), 45, 46, 47}
_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]', re.IGNORECASE)
_ODS_TABLE, _ODS_OFFICE, _ODS_TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office", "text")
)


@dataclass
class Worksheet:
    """A sparse grid of cells. Rows and columns are indexed from 0.

    Attributes:
        rows: The text of each non-empty cell, by row and then by column.
        merged_ranges: The top row, bottom row and left column of each merged range.
    """

    rows: dict[int, dict[int, str]] = field(default_factory=dict)
    merged_ranges: list[tuple[int, int, int]] = field(default_factory=list)

    def set_cell(self, row: int, column: int, text: str) -> None:
        if text:
            self.rows.setdefault(row, {})[column] = text

    def fill_merged_cells(self) -> None:
        """Copy each vertically merged cell to the non-empty rows that it spans."""
        indices = sorted(self.rows)
        for top, bottom, column in self.merged_ranges:
            text = self.rows.get(top, {}).get(column, "")
            for row in indices[bisect_right(indices, top) : bisect_right(indices, bottom)]:
                self.set_cell(row, column, text)


def read_worksheets(path: Path) -> list[Worksheet]:
    """Read the workbook at ``path``, detecting its format from the content, not the suffix."""
    if not (content := path.read_bytes()):
        raise CorpusError(f"{path} cannot be read as a workbook: the file is empty")
    try:
        if content.startswith(b"PK"):
            archive = ZipFile(io.BytesIO(content))
            read_archive = _read_ods if "content.xml" in archive.namelist() else _read_xlsx
            worksheets = list(read_archive(archive))
        else:
            worksheets = _read_xls(content)
    except (
        *(BadZipFile, zlib.error, EOFError, RuntimeError),  # The archive is damaged or encrypted.
        *(ElementTree.ParseError, LookupError, ValueError, OverflowError),
    ) as error:
        raise CorpusError(f"{path} cannot be read as a workbook: {error}") from None
    for worksheet in worksheets:
        worksheet.fill_merged_cells()
    return worksheets


def _format_number(value: float, *, is_time: bool) -> str:
    """Format a numeric cell. If ``is_time``, ``value`` is in days, as Excel stores times."""
    if is_time and abs(value) <= timedelta.max.days:
        return str(timedelta(milliseconds=round(value * 86_400_000)))
    return format_cell(value)


def _iter_elements(archive: ZipFile, name: str, *tags: str) -> Iterator[tuple[str, Element]]:
    """Stream the elements of an XML member whose local names are in ``tags``."""
    with archive.open(name) as member:
        for _, element in ElementTree.iterparse(member):
            if (tag := element.tag.rpartition("}")[2]) in tags:
                yield tag, element
                element.clear()


def _read_xlsx(archive: ZipFile) -> Iterator[Worksheet]:
    workbook = _find_related_parts(archive, "")["officeDocument"][0]
    parts = _find_related_parts(archive, workbook)
    strings = [
        _get_xlsx_text(item)
        for name in parts.get("sharedStrings", ())
        for _, item in _iter_elements(archive, name, "si")
    ]
    time_styles = {
        style for name in parts.get("styles", ()) for style in _find_time_styles(archive.read(name))
    }
    for name in parts.get("worksheet", ()):
        worksheet, row = Worksheet(), -1
        for tag, element in _iter_elements(archive, name, "row", "mergeCell"):
            if tag == "mergeCell":
                corners = element.attrib["ref"].split(":")
                (top, left), (bottom, _) = map(_parse_reference, (corners[0], corners[-1]))
                worksheet.merged_ranges.append((top, bottom, left))
                continue
            # A row or a cell without a reference follows the previous one.
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                reference = cell.get("r")
                row, column = _parse_reference(reference) if reference else (row, column + 1)
                worksheet.set_cell(row, column, _get_xlsx_value(cell, strings, time_styles))
        yield worksheet


def _find_related_parts(archive: ZipFile, part: str) -> dict[str, list[str]]:
    """Return the member names that ``part`` refers to, by relationship type."""
    directory, name = posixpath.split(part)
    members = {member.lower(): member for member in archive.namelist()}
    parts: dict[str, list[str]] = {}
    relationships = posixpath.join(directory, "_rels", f"{name}.rels")
    for _, element in _iter_elements(archive, relationships, "Relationship"):
        target = posixpath.normpath(posixpath.join("/", directory, element.attrib["Target"]))
        if member := members.get(target[1:].lower()):
            parts.setdefault(element.attrib["Type"].rpartition("/")[2], []).append(member)
    return parts


def _find_time_styles(styles: bytes) -> Iterator[str]:
    """Yield the index of each cell style that displays a number as a date or a time."""
    root = ElementTree.fromstring(styles)
    is_time = dict.fromkeys(map(str, _BUILTIN_TIME_FORMAT_IDS), True)
    for number_format in root.iterfind("{*}numFmts/{*}numFmt"):
        code = _FORMAT_LITERALS.sub("", number_format.get("formatCode", ""))
        is_time[number_format.attrib["numFmtId"]] = bool(re.search("(?i)[dmyhs]", code))
    for index, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
        if is_time.get(style.get("numFmtId", "0")):
            yield str(index)


def _parse_reference(reference: str) -> tuple[int, int]:
    """Return the row and column indices of a reference such as B12."""
    letters, column = reference.rstrip("0123456789"), 0
    for letter in letters:
        column = 26 * column + int(letter, 36) - 9
    return int(reference[len(letters) :]) - 1, column - 1


def _get_xlsx_value(cell: Element, strings: list[str], time_styles: set[str]) -> str:
    cell_type, namespace = cell.get("t", "n"), cell.tag.removesuffix("c")
    if cell_type == "inlineStr":
        return "".join(map(_get_xlsx_text, cell.iterfind(f"{namespace}is")))
    if not (value := cell.findtext(f"{namespace}v")) or cell_type == "e":
        return ""
    match cell_type:
        case "s":
            return strings[int(value)]
        case "b":
            return str(value == "1")
        case "n":
            return _format_number(float(value), is_time=cell.get("s") in time_styles)
    return value


def _get_xlsx_text(item: Element) -> str:
    """Join a string's runs, omitting its phonetic annotations."""
    runs = [*item.iterfind("{*}t"), *item.iterfind("{*}r/{*}t")]
    text = "".join(run.text or "" for run in runs)
    return re.sub("_x(00[0-9A-Fa-f]{2})_", lambda escape: chr(int(escape[1], 16)), text)


def _read_ods(archive: ZipFile) -> Iterator[Worksheet]:
    worksheet, row = Worksheet(), 0
    for tag, element in _iter_elements(archive, "content.xml", "table", "table-row"):
        if tag == "table":
            yield worksheet
            worksheet, row = Worksheet(), 0
            continue
        row_cells: dict[int, str] = {}
        column = 0
        for cell in element:
            stop = min(column + _get_ods_count(cell, "columns-repeated"), _MAX_COLUMNS)
            if text := _get_ods_value(cell):
                row_cells |= dict.fromkeys(range(column, stop), text)
                if (row_span := _get_ods_count(cell, "rows-spanned")) > 1:
                    worksheet.merged_ranges.append((row, row + row_span - 1, column))
            column = stop
        stop = min(row + _get_ods_count(element, "rows-repeated"), _MAX_ROWS)
        if row_cells:
            worksheet.rows |= dict.fromkeys(range(row, stop), row_cells)
        row = stop


def _get_ods_count(element: Element, name: str) -> int:
    return int(element.get(f"{_ODS_TABLE}number-{name}", 1))


def _get_ods_value(cell: Element) -> str:
    """Prefer the stored value to the displayed text, which may be rounded."""
    if (number := cell.get(f"{_ODS_OFFICE}value")) is not None:
        return format_cell(float(number))
    if time := re.fullmatch(r"PT(\d+)H(\d+)M([\d.]+)S", cell.get(f"{_ODS_OFFICE}time-value", "")):
        return ":".join(time.groups())
    paragraphs = map(_get_ods_text, cell.iterfind(f"{_ODS_TEXT}p"))
    return cell.get(f"{_ODS_OFFICE}string-value") or "\n".join(paragraphs)


def _get_ods_text(element: Element) -> str:
    if element.tag in (f"{_ODS_TEXT}s", f"{_ODS_TEXT}tab", f"{_ODS_TEXT}line-break"):
        return " " * min(int(element.get(f"{_ODS_TEXT}c", 1)), 255)
    children = (_get_ods_text(child) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(children)


def _read_xls(content: bytes) -> list[Worksheet]:
    import xlrd  # type: ignore[import-untyped]

    try:
        book = xlrd.open_workbook(
            file_contents=content,
            formatting_info=True,  # Loads the merged ranges.
            ragged_rows=True,
            logfile=io.StringIO(),
        )
    except Exception as error:  # xlrd raises many types on a damaged file.
        raise ValueError(str(error) or type(error).__name__) from None
    worksheets = []
    for sheet in book.sheets():
        merged_ranges = [(top, stop - 1, left) for top, stop, left, _ in sheet.merged_cells]
        worksheets.append(worksheet := Worksheet(merged_ranges=merged_ranges))
        for row in range(sheet.nrows):
            cells = zip(sheet.row_types(row), sheet.row_values(row), strict=True)
            for column, (cell_type, value) in enumerate(cells):
                if cell_type == xlrd.XL_CELL_TEXT:
                    worksheet.set_cell(row, column, value)
                elif cell_type == xlrd.XL_CELL_BOOLEAN:
                    worksheet.set_cell(row, column, str(bool(value)))
                elif cell_type in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    is_time = cell_type == xlrd.XL_CELL_DATE
                    worksheet.set_cell(row, column, _format_number(value, is_time=is_time))
    return worksheets
