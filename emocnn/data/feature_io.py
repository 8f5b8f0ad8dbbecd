"""Readers and writers of feature files: .npy with its index, .csv, .parquet and dense .arff."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from emocnn.audio.source import AudioSource
from emocnn.data.cells import format_cell
from emocnn.data.columns import METADATA_PREFIX, TableConfig, map_columns
from emocnn.data.feature_index import (
    PROVENANCE_COLUMNS,
    REQUIRED_COLUMNS,
    ROW_DIGEST_COLUMN,
    Index,
    IndexRow,
    add_provenance_and_metadata,
    align_index_rows,
    apply_edits,
    build_index,
    compute_row_digest,
    get_index_path,
    is_numeric_column,
)
from emocnn.data.manifest import Manifest, parse_manifest, read_manifest
from emocnn.data.parquet_tables import find_embedded_sources
from emocnn.data.paths import resolve_path
from emocnn.data.tables import Table, read_text
from emocnn.data.types import Clip
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.atomic_io import open_text_writer, write_atomically, write_text_atomically
from emocnn.utils.tensors import Floats
from emocnn.utils.text import escape_cell, escape_path_cell, escape_surrogates, format_list

# openSMILE's column names, and an embedding's, which end in their index.
_FEATURE_COLUMN = re.compile(r"_sma|PerSec$|SegmentLength|_dBp$|\[\d+\]$")
_ARFF_STRING = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_ARFF_ATTRIBUTE = re.compile(rf"@attribute\s+(?:{_ARFF_STRING}|(\S+))", re.IGNORECASE)
_ARFF_VALUE = re.compile(rf"\s*(?:(?:{_ARFF_STRING})\s*|([^,]*)),")
_ARFF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_ARFF_NOMINAL_COLUMNS = ("speaker", "fold", "split", "features", "label")

type Batches = Iterable[Floats]  # Each is (rows, columns).


@dataclass(frozen=True)
class FeatureTable:
    """A feature file's content. An array has no ``columns``, and may have no ``index``."""

    values: Floats
    columns: Sequence[str] | None
    index: Manifest | None

    @property
    def is_from_emocnn(self) -> bool:
        """Whether it has the layout that emocnn writes. Any array does."""
        return self.columns is None or all(map(self.get_column, REQUIRED_COLUMNS))

    def get_column(self, name: str) -> list[str] | None:
        """Return the cells of the index column ``name``, or None if there is none."""
        return self.index.get_column(name) if self.index else None

    def select_columns(self, columns: Sequence[str], path: Path) -> Floats:
        """Return the values of ``columns`` in that order. ``path`` is for the error message."""
        if self.columns is None:
            return self.values
        indices = {name: index for index, name in enumerate(self.columns)}
        if missing := [name for name in columns if name not in indices]:
            raise CorpusError(f"{path} lacks feature columns: {format_list(missing, 2)}")
        return self.values[:, [indices[name] for name in columns]]

    def build_clips(self, path: Path) -> list[Clip]:
        """Return a clip for each row, with its file resolved from the feature file ``path``."""
        clips = []
        for row_index in range(len(self.values)):
            clip = self.index.rows[row_index].clip if self.index else Clip.from_file("")
            file = clip.file and resolve_path(path.parent, clip.file)
            source = AudioSource(file or f"{path}, row {row_index + 1}")
            metadata = {k: v for k, v in clip.metadata.items() if k not in PROVENANCE_COLUMNS}
            clips.append(replace(clip, source=source, corpus=str(path), metadata=metadata))
        embedded = find_embedded_sources(clip.file for clip in clips)
        return [replace(c, source=embedded[c.file]) if c.file in embedded else c for c in clips]


def list_feature_files(path: Path) -> list[Path]:
    """Return ``path``, and its index file if it is an array."""
    return [path, get_index_path(path)] if path.suffix.lower() == ".npy" else [path]


def is_feature_file(path: Path) -> bool:
    """Decide by suffix, and for CSV and Parquet, which may be manifests, by column names."""
    suffix = path.suffix.lower()
    if suffix == ".csv" and path.is_file():
        with path.open("rb") as file:
            prefix = file.read(2**16).replace(b"\0", b"")
        is_embedding = b"[0]" in prefix.partition(b"\n")[0] and prefix.count(b"]") > 10
        return is_embedding or prefix.count(b"_sma") > 10
    if suffix == ".parquet" and path.is_file():
        from pyarrow import ArrowException, parquet

        # A corrupt file is reported when it is read.
        with suppress(ArrowException, OSError), path.open("rb") as file:
            return any(map(_is_feature_column, parquet.read_schema(file).names))
    return suffix in _FORMATS and suffix != ".csv"


def validate_feature_suffix(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"{path}: a feature file must end in {', '.join(_FORMATS)}")


def read_features(path: Path, config: TableConfig | None = None) -> FeatureTable:
    """Read a feature file. Raise ``CorpusError`` if it is corrupt or empty."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist; create it with: emocnn extract AUDIO -o {path}")
    try:
        table = _FORMATS[path.suffix.lower()].reader(path, config or TableConfig())
    except (ValueError, EOFError, csv.Error) as error:
        raise CorpusError(f"{path} is corrupt or is not a feature file: {error}") from None
    if not len(table.values):
        raise CorpusError(f"{path} contains no rows")
    return table


def read_existing_index(path: Path) -> Manifest | None:
    """Return the index of the feature file ``path``, or None unless ``extract`` wrote it."""
    index, required_columns = None, [*REQUIRED_COLUMNS]
    with suppress(CorpusError, OSError):
        if os.path.isfile(path):
            index = read_features(path).index if is_feature_file(path) else None
        elif path.suffix.lower() == ".npy" and os.path.isfile(get_index_path(path)):
            index = read_manifest(get_index_path(path))  # Its array was deleted.
            required_columns.append(ROW_DIGEST_COLUMN)
    return index if index and all(map(index.get_column, required_columns)) else None


def write_features(
    path: Path,
    clips: Sequence[Clip],
    feature_set_name: str,
    columns: Sequence[str],
    batches: Batches,
    edits: Mapping[int, IndexRow] | None = None,
) -> None:
    """Write a row for each clip atomically, in the format of the suffix of ``path``.

    Args:
        batches: Arrays of shape (rows, len(columns)), with ``len(clips)`` rows in total.
        edits: Annotations to write instead of the clips' own, by index into ``clips``.
    """
    index, suffix = build_index(clips, path.parent), path.suffix.lower()
    # Other programs read an IS09 table's columns by position, so it gets no additional ones. Its
    # rows can be recomputed quickly to verify them against their audio.
    if suffix == ".npy" or feature_set_name != "is09":
        add_provenance_and_metadata(index, clips, feature_set_name)
    apply_edits(index, edits or {})
    _FORMATS[suffix].writer(path, index, columns, batches)


def _format_index_rows(index: Index) -> Iterator[list[str]]:
    for file, *cells in zip(*index.values(), strict=True):
        yield [escape_path_cell(file), *map(escape_cell, cells)]


def _format_feature_rows(batches: Batches) -> Iterator[list[str]]:
    # Nine significant digits round-trip every float32.
    return ([f"{value:.9g}" for value in row] for batch in batches for row in batch.tolist())


def _write_npy(path: Path, index: Index, columns: Sequence[str], batches: Batches) -> None:
    digests: list[str] = []
    # Two files cannot be replaced atomically. The index is renamed first: if the process is killed
    # in between, its row digests expose the stale array, and no edited label is lost.
    with write_atomically(path) as array_path, write_atomically(get_index_path(path)) as index_path:
        with array_path.open("wb") as file:
            shape = len(index["file"]), len(columns)
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for batch in batches:
                file.write(batch.astype("<f4").tobytes())
                digests += map(compute_row_digest, batch)
            file.flush()
            os.fsync(file.fileno())
        index = index | {ROW_DIGEST_COLUMN: digests}
        with open_text_writer(index_path) as index_file:
            csv.writer(index_file).writerows([map(escape_cell, index), *_format_index_rows(index)])


def _write_csv(path: Path, index: Index, columns: Sequence[str], batches: Batches) -> None:
    rows = zip(_format_index_rows(index), _format_feature_rows(batches), strict=True)
    with write_text_atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow([*map(escape_cell, index), *columns])
        writer.writerows(cells + values for cells, values in rows)


def _write_arff(path: Path, index: Index, columns: Sequence[str], batches: Batches) -> None:
    leading = [name for name in index if name != "label"]  # Weka expects the class last.
    text_columns = {name for name in index if not is_numeric_column(name)}

    def format_value(name: str, row_index: int) -> str:
        cell = index[name][row_index]
        return _quote_arff(cell) if name in text_columns else cell or "?"

    with write_text_atomically(path) as file:
        file.write("@relation emocnn\n\n")
        for name in (*leading, *columns, "label"):
            data_type = "string" if name in text_columns else "numeric"
            if name in _ARFF_NOMINAL_COLUMNS and (levels := sorted(set(index[name]) - {""})):
                data_type = "{" + ",".join(map(_quote_arff, levels)) + "}"
            attribute = name if re.fullmatch(r"[\w.\[\]-]+", name) else _quote_arff(name)
            file.write(f"@attribute {attribute} {data_type}\n")
        file.write("\n@data\n")
        for row_index, values in enumerate(_format_feature_rows(batches)):
            cells = (format_value(name, row_index) for name in leading)
            file.write(",".join([*cells, *values, format_value("label", row_index)]) + "\n")


def _quote_arff(text: str) -> str:
    escaped = re.sub(r"[\\'\n]", lambda match: "\\" + match[0].replace("\n", "n"), text)
    return f"'{escaped}'" if text else "?"


def _write_parquet(path: Path, index: Index, columns: Sequence[str], batches: Batches) -> None:
    import pyarrow
    from pyarrow import parquet

    index_arrays = [
        pyarrow.array([escape_surrogates(cell) or None for cell in cells], "string").cast(
            "float64" if is_numeric_column(name) else "string"
        )
        for name, cells in index.items()
    ]
    schema = pyarrow.schema(
        [(name, array.type) for name, array in zip(index, index_arrays, strict=True)]
        + [(name, pyarrow.float32()) for name in columns]
    )
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        writer, offset = parquet.ParquetWriter(file, schema, use_dictionary=False), 0
        for batch in batches:
            index_slices = [array.slice(offset, len(batch)) for array in index_arrays]
            writer.write_table(pyarrow.table([*index_slices, *batch.T], schema=schema))
            offset += len(batch)
        writer.close()


def _read_npy(path: Path, config: TableConfig) -> FeatureTable:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise ValueError(f"its array is {values.shape} {values.dtype}, not (clips, features)")
    values = np.asarray(values, np.float32)
    if not get_index_path(path).is_file():
        return FeatureTable(values, None, None)
    index = read_manifest(get_index_path(path), config)
    row_indices = align_index_rows(values, index, path)
    index = replace(index, rows=[index.rows[i] for i in np.argsort(row_indices)])
    is_complete = len(row_indices) == len(values)
    return FeatureTable(values if is_complete else values[sorted(row_indices)], None, index)


def _read_csv(path: Path, config: TableConfig) -> FeatureTable:
    text = read_text(path, config.encoding)
    delimiter = max(",;\t", key=text[: 2**16].partition("\n")[0].count)
    rows = filter(any, csv.reader(io.StringIO(text, newline=None), delimiter=delimiter))
    return _parse_text_rows(path, config, next(rows), rows)


def _read_arff(path: Path, config: TableConfig) -> FeatureTable:
    text, header = read_text(path, config.encoding), []
    lines = (line for line in map(str.strip, text.split("\n")) if line[:1] not in ("", "%"))
    for line in lines:
        if attribute := _ARFF_ATTRIBUTE.match(line):
            header.append(_unquote_arff(*attribute.groups("")))
        elif line.lower() == "@data":
            rows = ([_unquote_arff(*v) for v in _ARFF_VALUE.findall(row + ",")] for row in lines)
            return _parse_text_rows(path, config, header, rows)
    raise ValueError("it has no @data section")


def _unquote_arff(single_quoted: str, double_quoted: str, unquoted: str) -> str:
    text = single_quoted + double_quoted
    return unquoted or re.sub(r"\\(.)", lambda match: _ARFF_ESCAPES.get(match[1], match[1]), text)


def _parse_text_rows(
    path: Path, config: TableConfig, header: Sequence[str], rows: Iterable[Sequence[str]]
) -> FeatureTable:
    header = [name.strip() for name in header]
    feature_indices = [i for i, name in enumerate(header) if _is_feature_column(name)]
    other_indices = [i for i, name in enumerate(header) if not _is_feature_column(name)]
    values, index_rows = [], []
    for row_number, cells in enumerate(rows, start=1):
        if len(cells) != len(header):
            raise ValueError(f"row {row_number} has {len(cells)} cells for {len(header)} columns")
        numbers = [cells[i].replace(",", ".").strip(" ?") or "nan" for i in feature_indices]
        values.append(np.array(numbers, dtype=np.float32))
        index_rows.append([cells[i] for i in other_indices])
    index = _parse_index(path, config, [header[i] for i in other_indices], index_rows)
    return FeatureTable(np.array(values), [header[i] for i in feature_indices], index)


def _read_parquet(path: Path, config: TableConfig) -> FeatureTable:
    from pyarrow import parquet

    table = parquet.read_table(io.BytesIO(path.read_bytes()))
    columns = [name for name in table.column_names if _is_feature_column(name)]
    header = [name for name in table.column_names if not _is_feature_column(name)]
    values = np.array([table[name].to_numpy() for name in columns], dtype=np.float32).T
    rows = [list(map(format_cell, row.values())) for row in table.select(header).to_pylist()]
    index = _parse_index(path, config, header, rows) if header else None
    return FeatureTable(values, columns, index)


def _parse_index(
    path: Path, config: TableConfig, header: list[str], rows: list[list[str]]
) -> Manifest:
    if "name" in header and "file" not in header:
        # SMILExtract calls the file column "name", and writes "unknown" for missing values.
        rows = [[re.sub(r"^'(.*)'$", r"\1", cell) for cell in row] for row in rows]
        header = ["recording" if name == "name" else name for name in header]
        for column, name in enumerate(header):
            if name == "recording" or all(row[column] == "unknown" for row in rows):
                for row in rows:
                    row[column] = "" if row[column] in ("unknown", "?") else row[column]
    return parse_manifest(Table(path, map_columns(path, header, config), list(enumerate(rows, 1))))


def _is_feature_column(name: str) -> bool:
    is_annotation = is_numeric_column(name) or name.startswith(METADATA_PREFIX)
    return bool(_FEATURE_COLUMN.search(name)) and not is_annotation


class _Format(NamedTuple):
    reader: Callable[[Path, TableConfig], FeatureTable]
    writer: Callable[[Path, Index, Sequence[str], Batches], None]


_FORMATS = {
    ".npy": _Format(_read_npy, _write_npy),
    ".csv": _Format(_read_csv, _write_csv),
    ".parquet": _Format(_read_parquet, _write_parquet),
    ".arff": _Format(_read_arff, _write_arff),
}
