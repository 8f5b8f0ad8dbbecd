"""Cell values, merged cells and memory use of .xlsx, .ods and .xls manifests."""

import struct
import tracemalloc
from datetime import time, timedelta
from operator import attrgetter
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pytest

from emocnn.data.columns import TableConfig
from emocnn.data.manifest import load_manifest_clips
from emocnn.data.workbooks import read_worksheets
from emocnn.errors import CorpusError
from tests.data.manifest_helpers import create_files, load_rows

MANIFEST_CELLS = {(0, 0): "file", (0, 1): "label", (1, 0): "a.wav", (1, 1): "joy"}


def write_xlsx(cells):
    book = openpyxl.Workbook()
    for (row, column), value in cells.items():
        book.active.cell(row + 1, column + 1, value)
    book.save("book.xlsx")
    return Path("book.xlsx")


def write_ods_rows(rows_xml):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with ZipFile("book.ods", "w") as archive:
        table = f"<table:table>{rows_xml}</table:table>"
        archive.writestr("content.xml", f"<office:body {namespaces}>{table}</office:body>")
    return Path("book.ods")


def format_ods_cell(text, attributes=""):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def write_ods(cells):
    xml, next_row = "", 0
    for row in sorted({row for row, _ in cells}):
        xml += f'<table:table-row table:number-rows-repeated="{row - next_row}"/><table:table-row>'
        next_row, next_column = row + 1, 0
        for column in sorted(column for index, column in cells if index == row):
            xml += f'<table:table-cell table:number-columns-repeated="{column - next_column}"/>'
            xml += format_ods_cell(cells[row, column])
            next_column = column + 1
        xml += "</table:table-row>"
    return write_ods_rows(xml)


def write_xls(cells):
    """Write a BIFF8 stream with one worksheet of LABEL records."""

    def pack_record(record_id, content=b""):
        return struct.pack("<HH", record_id, len(content)) + content

    def pack_bof(stream_type):
        return pack_record(0x809, struct.pack("<HH12x", 0x600, stream_type))

    def pack_globals(sheet_offset):
        cell_style = pack_record(0xE0, struct.pack("<HHH14x", 0, 0, 0xFFF4))
        sheet_entry = pack_record(0x85, struct.pack("<I2xBB", sheet_offset, 1, 0) + b"A")
        return pack_bof(0x5) + cell_style + sheet_entry + pack_record(0xA)

    labels = b"".join(
        pack_record(0x204, struct.pack("<HHHHB", row, column, 0, len(text), 0) + text.encode())
        for (row, column), text in cells.items()
    )
    path = Path("book.xls")
    path.write_bytes(
        pack_globals(len(pack_globals(0))) + pack_bof(0x10) + labels + pack_record(0xA)
    )
    return path


def read_fields(path, *names):
    create_files("a.wav", "b.wav")
    return list(map(attrgetter(*names), load_manifest_clips(path, TableConfig())))


@pytest.mark.parametrize(
    ("write", "last_row", "last_column"),
    [
        (write_xlsx, 2**20 - 1, 2**14 - 1),
        (write_ods, 2**20 - 1, 2**14 - 1),
        (write_xls, 65535, 255),
    ],
)
def test_cells_in_last_row_and_column_are_read_in_bounded_memory(write, last_row, last_column):
    edge_cells = {(0, last_column): "x", (4999, last_column): "x", (last_row, last_column): "x"}
    path = write(MANIFEST_CELLS | edge_cells | {(last_row, 0): "b.wav", (last_row, 1): "fear"})
    tracemalloc.start()
    rows = read_fields(path, "file", "label")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [("a.wav", "joy"), ("b.wav", "fear")]
    assert peak_bytes < 50e6


def test_xlsx_cell_types_are_formatted_as_text():
    values = [3, 2.5, True, "#N/A", time(0, 1, 2, 500_000), timedelta(hours=25), "a_x000D_b"]
    (worksheet,) = read_worksheets(
        write_xlsx({(0, index): value for index, value in enumerate(values)})
    )
    expected = {0: "3", 1: "2.5", 2: "True", 4: "0:01:02.500000", 5: "1 day, 1:00:00", 6: "a\rb"}
    assert worksheet.rows == {0: expected}


def test_xlsx_number_format_with_a_unit_is_not_a_time():
    book = openpyxl.Workbook()
    book.active.cell(1, 1, 2.5).number_format = '[Red]0.0 "s"'
    book.save("book.xlsx")
    assert read_worksheets(Path("book.xlsx"))[0].rows == {0: {0: "2.5"}}


def test_xlsx_title_is_skipped_and_numbers_become_names():
    create_files("a.wav", "b.wav")
    book = openpyxl.Workbook()
    for row in (["Study"], [], ["File", "Emotion", "Speaker"], ["a.wav", "Joy", 3], ["b", 1, "03"]):
        book.active.append(row)
    book.save("labels.xlsx")
    assert (
        load_rows(".") == load_rows("labels.xlsx") == [("a.wav", "joy", "3"), ("b.wav", "1", "3")]
    )


def test_xlsx_merged_cell_applies_to_all_its_rows():
    create_files("a.wav", "b.wav", "c.wav")
    book = openpyxl.Workbook()
    rows = [["Emotion"], ["file", "label", "speaker"], ["a", "joy", "ana"], ["b"], ["c", "fear"]]
    for row in rows:
        book.active.append(row)
    for cell_range in ("A1:C1", "B3:B4", "C3:C5"):
        book.active.merge_cells(cell_range)
    book.save("s.xlsx")
    assert [row[1:] for row in load_rows("s.xlsx")] == [
        ("joy", "ana"),
        ("joy", "ana"),
        ("fear", "ana"),
    ]


def test_ods_stored_values_and_merged_cells():
    rows = [
        [format_ods_cell(name) for name in ("file", "speaker", "start", "end")],
        [
            format_ods_cell("a.wav"),
            format_ods_cell(
                "Ann<text:s/><text:span>Lee</text:span>", 'table:number-rows-spanned="2"'
            ),
            format_ods_cell("1.3", 'office:value="1.25"'),
            format_ods_cell("01:02", 'office:time-value="PT00H01M02.5S"'),
        ],
        [format_ods_cell("b.wav"), "<table:covered-table-cell/>"],
    ]
    path = write_ods_rows("".join(f"<table:table-row>{''.join(r)}</table:table-row>" for r in rows))
    expected = [("ann lee", 1.25, 62.5), ("ann lee", None, None)]
    assert read_fields(path, "speaker", "segment.start", "segment.end") == expected


@pytest.mark.parametrize("write", [write_xlsx, write_ods, write_xls])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_workbook_is_an_error(write, kept_fraction):
    content = (path := write(MANIFEST_CELLS)).read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(CorpusError, match="cannot be read as a workbook"):
        read_worksheets(path)
