"""Audio in a column of a Parquet file, which is read row by row when it is decoded.

A row's source is named like a file below the Parquet file: ``train.parquet/03a01Fa.wav``.
"""

import io
import os
import re
import threading
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from emocnn.audio.source import AudioSource
from emocnn.errors import AudioError
from emocnn.utils.text import describe_error

_EMBEDDED_NAME = re.compile(r"(.*?\.parquet)[/\\][^/\\]+(?:[/\\][^/\\]+)?", re.I | re.S)
_READ_BUFFER_BYTES = 2**20
_MAX_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class _AudioColumn:
    path: str
    name: str
    version: tuple[int, int]  # The file's size and modification time, which invalidate the cache.


@dataclass(frozen=True, slots=True)
class _RowLoader:
    column: _AudioColumn
    row_index: int

    def __call__(self) -> bytes:
        from pyarrow import ArrowException

        try:
            return _ROW_READER.read_row(self.column, self.row_index)
        except (ArrowException, OSError, ValueError) as error:
            cause = describe_error(error)
            raise AudioError(f"the Parquet row cannot be read: {cause}") from None


class _RowReader:
    """A forward cursor with a cache of recent rows, because Parquet cannot seek in a row group."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[_AudioColumn, int], bytes] = OrderedDict()
        self._cached_bytes = 0
        self._column: _AudioColumn | None = None
        self._file: Any = None
        self._group_starts: list[int] = []
        self._batches: Iterator[Any] = iter(())
        self._unread_rows = range(0)  # Those that ``_batches`` has yet to yield.

    def read_row(self, column: _AudioColumn, row_index: int) -> bytes:
        with self._lock:
            if (key := (column, row_index)) not in self._cache:
                self._advance_cursor(column, row_index)
            self._cache.move_to_end(key)
            return self._cache[key]

    def _advance_cursor(self, column: _AudioColumn, row_index: int) -> None:
        rows, self._unread_rows = self._unread_rows, range(0)  # An error resets the cursor.
        if column != self._column:
            self._open_file(column)
            rows = range(0)
        if row_index not in rows:
            group = bisect_right(self._group_starts, row_index) - 1
            rows = range(*self._group_starts[group : group + 2])
            self._batches = self._file.iter_batches(1, [group], [column.name], use_threads=False)
        # Skipped rows are cached too: threads request adjacent rows out of order.
        for index, batch in zip(range(rows.start, row_index + 1), self._batches, strict=False):
            self._cache_row((column, index), _encode_cell(batch.column(0)[0]))
        self._unread_rows = range(row_index + 1, rows.stop)

    def _open_file(self, column: _AudioColumn) -> None:
        if _get_version(column.path) != column.version:
            raise OSError("the file changed after its rows were listed")
        file = open_parquet(column.path)
        sizes = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
        self._column, self._file, self._group_starts = column, file, [0, *accumulate(sizes)]

    def _cache_row(self, key: tuple[_AudioColumn, int], content: bytes) -> None:
        self._cached_bytes += len(content) - len(self._cache.pop(key, b""))
        self._cache[key] = content
        while self._cached_bytes > _MAX_CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])


_ROW_READER = _RowReader()


def open_parquet(path: str | Path) -> Any:
    """Return a ``ParquetFile`` that holds one page in memory, and not a whole column chunk."""
    from pyarrow import OSFile, parquet

    file = OSFile(os.fsencode(path))
    return parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)


def get_payload_field(column_type: Any) -> str | None:
    """Return the struct field that holds audio, "" for a binary column, or None for other types."""
    from pyarrow import types

    if types.is_struct(column_type):
        names = set(column_type.names)
        if {"array", "sampling_rate"} <= names:
            return "array"
        return "bytes" if {"bytes", "path"} <= names else None
    return "" if str(column_type) in ("binary", "large_binary", "binary_view") else None


def list_audio_cells(path: Path, file: Any, name: str) -> list[AudioSource | str]:
    """Return for each row of the column ``name`` its embedded audio, or else its path or ""."""
    column_type = file.schema_arrow.field(name).type
    payload_field = get_payload_field(column_type)
    paths = [""] * file.metadata.num_rows
    if payload_field and "path" in column_type.names:
        structs = file.read([f"{name}.path"], use_threads=False).column(0).to_pylist()
        paths = [str((struct or {}).get("path") or "") for struct in structs]
    base_names = [re.split(r"[/\\]", path)[-1].strip() for path in paths]
    counts = Counter(base_names)
    column = _AudioColumn(os.path.abspath(path), name, _get_version(path))

    def create_source(row_index: int) -> AudioSource:
        base_name, row_name = base_names[row_index], f"row {row_index + 1}"
        if base_name.strip("."):
            row_name = base_name if counts[base_name] == 1 else os.path.join(row_name, base_name)
        suffix = ".wav" if payload_field == "array" else os.path.splitext(base_name)[1]
        loader = _RowLoader(column, row_index)
        return AudioSource.from_loader(loader, suffix, os.path.join(path, row_name))

    flags = enumerate(_iter_payload_flags(file, name, payload_field or ""))
    return [create_source(index) if has_payload else paths[index] for index, has_payload in flags]


def _iter_payload_flags(file: Any, name: str, payload_field: str) -> Iterator[bool]:
    """Yield whether each row has audio. The statistics of most row groups make a scan needless."""
    leaf = f"{name}.{payload_field}" if payload_field else name
    leaves: Sequence[str] = [file.schema.column(index).path for index in range(len(file.schema))]
    for group in range(file.num_row_groups):
        metadata = file.metadata.row_group(group)
        statistics = metadata.column(leaves.index(leaf)).statistics if leaf in leaves else None
        null_count = statistics.null_count if statistics and statistics.has_null_count else None
        if null_count in (0, metadata.num_rows):
            yield from [null_count == 0] * metadata.num_rows
            continue
        for batch in file.iter_batches(8, [group], [leaf], use_threads=False):
            payloads = batch.column(0).flatten()[0] if payload_field else batch.column(0)
            yield from payloads.is_valid().to_pylist()


def _encode_cell(cell: Any) -> bytes:
    """Return the encoded audio in ``cell``. Samples become a WAV file; an invalid cell is empty."""
    payload_field = get_payload_field(cell.type)
    payload = cell[payload_field] if payload_field and cell.is_valid else cell
    if payload_field != "array" or not payload.is_valid:
        return payload.as_py() or b""
    import soundfile

    values = payload.values.to_numpy(zero_copy_only=False)
    file = io.BytesIO()
    try:
        samples = np.stack(values).T if values.dtype == object else values  # Channels are rows.
        sample_rate = int(cell["sampling_rate"].as_py())
        soundfile.write(file, samples.astype(np.float32), sample_rate, "FLOAT", format="WAV")
    except TypeError, ValueError, OverflowError, soundfile.SoundFileError:
        return b""
    return file.getvalue()


def _get_version(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def find_container(name: str) -> str | None:
    """Return the existing Parquet file that the source ``name`` is a row of, or None."""
    match = _EMBEDDED_NAME.fullmatch(name)
    return match[1] if match and os.path.isfile(match[1]) else None


def find_storage_file(name: str) -> str | None:
    """Return the existing file that stores the audio ``name``: itself, or its Parquet file."""
    return name if os.path.isfile(name) else find_container(name)
