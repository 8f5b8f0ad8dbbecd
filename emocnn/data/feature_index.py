"""The index of a feature file: each row's clip and annotations, and the digests that link them.

A row's ``label_digest`` is the digest of its annotations as the inputs gave them. It is the base of
a three-way merge that preserves a user's edits when ``extract`` rewrites the file.
"""

import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from emocnn.data.cells import get_canonical_id, normalize_name
from emocnn.data.columns import METADATA_PREFIX, RATING_PREFIX, VOTES_PREFIX
from emocnn.data.embedded_audio import find_container, find_storage_file
from emocnn.data.manifest import Manifest
from emocnn.data.paths import resolve_path
from emocnn.data.types import Clip, ClipKey
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.tensors import Floats
from emocnn.utils.text import format_count, unescape_cell

REQUIRED_COLUMNS = ("file", "label", "speaker", "fold")
FEATURE_SET_COLUMN, AUDIO_DIGEST_COLUMN = "features", "audio_digest"
ROW_DIGEST_COLUMN, _LABEL_DIGEST_COLUMN = "row_digest", "label_digest"
PROVENANCE_COLUMNS = (
    FEATURE_SET_COLUMN,
    AUDIO_DIGEST_COLUMN,
    ROW_DIGEST_COLUMN,
    _LABEL_DIGEST_COLUMN,
)

_SEGMENT_COLUMNS = ("start", "end", "channel")
# Every other column is an annotation, which a user may edit.
_IDENTITY_COLUMNS = {"file", *_SEGMENT_COLUMNS, *PROVENANCE_COLUMNS}
_DIGEST_BLOCK_COUNT, _DIGEST_BLOCK_BYTES = 16, 2**14
_MIN_ORDER_CHECK_ROWS, _MAX_ORDER_CHECK_ROWS = 20, 5000

type Index = dict[str, list[str]]  # Each column's cells, by header.
type IndexRow = Mapping[str, str]


def get_index_path(array_path: Path) -> Path:
    return array_path.with_suffix(".index.csv")


def is_numeric_column(name: str) -> bool:
    return name in _SEGMENT_COLUMNS or name.startswith((VOTES_PREFIX, RATING_PREFIX))


def build_index(clips: Sequence[Clip], directory: Path) -> Index:
    """Return the required columns and all non-empty others, with paths from ``directory``."""
    real_directory = Path(os.path.realpath(directory))
    index = {"file": [_get_portable_path(clip, real_directory) for clip in clips]}
    for name in (*REQUIRED_COLUMNS[1:], *_SEGMENT_COLUMNS, "split"):
        values = [getattr(c.segment if name in _SEGMENT_COLUMNS else c, name) for c in clips]
        if name in REQUIRED_COLUMNS or any(value is not None for value in values):
            index[name] = ["" if value is None else str(value) for value in values]
    for prefix, attribute in ((VOTES_PREFIX, "votes"), (RATING_PREFIX, "ratings")):
        mappings = [getattr(clip, attribute) or {} for clip in clips]
        for name in dict.fromkeys(name for mapping in mappings for name in mapping):
            index[prefix + name] = [str(mapping.get(name, "")) for mapping in mappings]
    return index


def _has_stored_audio(clip: Clip) -> bool:
    return not clip.source.is_in_memory or find_container(clip.file) is not None


def _get_portable_path(clip: Clip, directory: Path) -> str:
    """Return the clip's path relative to ``directory``, so that both can be moved together."""
    if not _has_stored_audio(clip):
        return clip.file
    path = Path(os.path.realpath(clip.file) if ".." in clip.file else os.path.abspath(clip.file))
    # A path that shares only the root with the directory will not be moved with it.
    has_common_ancestor = path.parts[:2] == directory.parts[:2]
    return (Path(os.path.relpath(path, directory)) if has_common_ancestor else path).as_posix()


def _build_metadata_columns(clips: Sequence[Clip]) -> Index:
    """Return the non-empty metadata, prefixed so that a header such as start is not a field."""
    headers = dict.fromkeys(header for clip in clips for header in clip.metadata)
    columns = {METADATA_PREFIX + h: [clip.metadata.get(h, "") for clip in clips] for h in headers}
    columns["text"] = [clip.segment.text or "" for clip in clips]
    return {name: cells for name, cells in columns.items() if any(cells)}


def add_provenance_and_metadata(index: Index, clips: Sequence[Clip], feature_set_name: str) -> None:
    """Add the feature set's name, the digests of audio and annotations, and the metadata."""
    get_digest, metadata = cache(compute_audio_digest), _build_metadata_columns(clips)
    index |= {
        FEATURE_SET_COLUMN: [feature_set_name] * len(clips),
        AUDIO_DIGEST_COLUMN: [
            get_digest(find_container(clip.file) or clip.file) if _has_stored_audio(clip) else ""
            for clip in clips
        ],
        _LABEL_DIGEST_COLUMN: list(map(_compute_label_digest, _split_rows(index | metadata))),
        **metadata,
    }


def compute_audio_digest(name: str) -> str:
    """Hash the size and evenly spaced blocks of the file that stores ``name``; "" if unreadable."""
    if not (file := find_storage_file(name)):
        return ""
    try:
        with open(file, "rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            blocks = [str(size).encode()]
            for offset in range(0, size, max(_DIGEST_BLOCK_BYTES, size // _DIGEST_BLOCK_COUNT)):
                stream.seek(offset)
                blocks.append(stream.read(_DIGEST_BLOCK_BYTES))
    except OSError:
        return ""
    return _compute_digest(b"".join(blocks))


def compute_row_digest(row: Floats) -> str:
    return _compute_digest(row.astype("<f4").tobytes())


def _compute_label_digest(row: IndexRow) -> str:
    """Hash the annotations, normalized so that saving from a spreadsheet is not an edit."""
    cells = _get_annotations(row).items()
    normalized = ((name, get_canonical_id(normalize_name(cell) or "")) for name, cell in cells)
    return _compute_digest(ascii(sorted(normalized)).encode())


def _compute_digest(content: bytes) -> str:
    # The leading letter prevents a spreadsheet from parsing the digest as a number.
    return "x" + hashlib.sha256(content).hexdigest()[:15]


def _split_rows(index: Index) -> list[IndexRow]:
    return [dict(zip(index, cells, strict=True)) for cells in zip(*index.values(), strict=True)]


def _get_annotations(row: IndexRow) -> IndexRow:
    return {
        n: cell for n, cell in row.items() if n not in _IDENTITY_COLUMNS and normalize_name(cell)
    }


def align_index_rows(values: Floats, index: Manifest, array_path: Path) -> list[int]:
    """Return the row of ``values`` that each row of ``index`` describes.

    Raises:
        CorpusError: If the index does not match the array.
    """
    index_path, digests = get_index_path(array_path), index.get_column(ROW_DIGEST_COLUMN)
    mismatch = (
        f"{array_path} has {len(values):,} rows but {index_path.name} has {len(index.rows):,}"
    )
    remedy = "run emocnn extract again with --overwrite"
    if digests is None:
        if len(index.rows) != len(values):
            raise CorpusError(f"{mismatch}; clear a label instead of deleting its row, or {remedy}")
        if _is_probably_reordered(values, [row.clip for row in index.rows]):
            raise CorpusError(
                f"the rows of {index_path.name} seem to have been sorted, so they no longer match "
                f"{array_path}; sort them by file again, or {remedy}"
            )
        return list(range(len(values)))
    unused_rows: dict[str, deque[int]] = defaultdict(deque)
    for row_index, feature_row in enumerate(values):
        unused_rows[compute_row_digest(feature_row)].append(row_index)
    row_indices = []
    for row, digest in zip(index.rows, digests, strict=True):
        if not (candidates := unused_rows[digest.lower()]):
            raise CorpusError(
                f"{mismatch}; {remedy}"
                if len(digests) > len(values)
                else f"{index_path}, row {row.number}, describes values that {array_path.name} "
                f"lacks; {remedy}, or if you changed the values and kept their order, delete the "
                f"column {ROW_DIGEST_COLUMN}"
            )
        row_indices.append(candidates.popleft())
    return row_indices


def _is_probably_reordered(values: Floats, clips: Sequence[Clip]) -> bool:
    """Return whether labels and speakers explain ``values`` much better when sorted by file."""
    sorted_clips = sorted(clips, key=lambda clip: clip.file.split("/"))
    if len(clips) < _MIN_ORDER_CHECK_ROWS or sorted_clips == list(clips):
        return False
    subsample = slice(None, None, -(-len(clips) // _MAX_ORDER_CHECK_ROWS))
    rows = np.nan_to_num(values[subsample].astype(np.float64), posinf=0, neginf=0)
    standardized = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-12)

    def compute_between_group_variance(ordered_clips: Sequence[Clip]) -> float:
        """Return the mean square between groups, which is 1 for a random order."""
        sum_of_squares, degrees_of_freedom = 0.0, 0
        for attribute in ("label", "speaker"):
            names = np.array([getattr(clip, attribute) or "" for clip in ordered_clips[subsample]])
            groups = [standardized[names == name] for name in np.unique(names)]
            sum_of_squares += sum(len(g) * np.square(g.mean(axis=0)).mean() for g in groups)
            degrees_of_freedom += len(groups) - 1
        return sum_of_squares / max(degrees_of_freedom, 1)

    threshold = max(2.0, 1.25 * compute_between_group_variance(clips))
    return compute_between_group_variance(sorted_clips) > threshold


def find_edits(path: Path, existing: Manifest, clips: Sequence[Clip]) -> dict[int, IndexRow]:
    """Return the edited annotations in the index ``existing``, keyed by index into ``clips``.

    Raises:
        UsageError: If writing ``clips`` to the feature file ``path`` could lose an edit.
    """
    is_array = path.suffix.lower() == ".npy"

    def make_conflict_error(cause: str) -> UsageError:
        return UsageError(
            f"{get_index_path(path) if is_array else path}: {cause}; "
            "choose another output path, or add --overwrite to replace it"
        )

    if is_array and path.is_file() and len(np.load(path, mmap_mode="r")) > len(existing.rows):
        raise make_conflict_error("rows were deleted, and extract would restore them")
    old_rows = _get_index_rows(existing)
    new_rows = _split_rows(build_index(clips, path.parent) | _build_metadata_columns(clips))
    used_columns = {column for row in old_rows for column in _get_annotations(row)}
    indices = {_make_row_key(clip.file, clip): index for index, clip in enumerate(clips)}
    edits, ambiguous_files = {}, []
    for old_row, old_clip in zip(old_rows, (row.clip for row in existing.rows), strict=True):
        base_digest = old_row.get(_LABEL_DIGEST_COLUMN, "").lower()
        if base_digest == (old_digest := _compute_label_digest(old_row)):
            continue
        file = resolve_path(path.parent, old_clip.file)
        if (index := indices.get(_make_row_key(file, old_clip))) is None:
            if base_digest:
                raise make_conflict_error(f"{file} was edited, and would get no row")
            continue
        new_row = new_rows[index]
        if not base_digest:  # Filling a column that was entirely empty loses nothing.
            if _compute_label_digest({n: new_row.get(n, "") for n in used_columns}) != old_digest:
                ambiguous_files.append(file)
        elif (new_digest := _compute_label_digest(new_row)) != old_digest:
            if new_digest != base_digest:
                raise make_conflict_error(f"{file} was changed here and in the inputs")
            audio_digest = old_row.get(AUDIO_DIGEST_COLUMN)
            if not find_storage_file(file) or compute_audio_digest(file) != audio_digest:
                raise make_conflict_error(f"{file} was edited, and its audio has changed")
            edits[index] = _get_annotations(old_row)
    if ambiguous_files:
        raise make_conflict_error(
            f"the labels or other annotations of {format_count(len(ambiguous_files), 'row')}, such "
            f"as {ambiguous_files[0]}, differ from the inputs' and may have been edited"
        )
    return edits


def apply_edits(index: Index, edits: Mapping[int, IndexRow]) -> None:
    """Replace the annotations of the rows at the keys of ``edits``, adding any new columns."""
    for name in dict.fromkeys(name for row in edits.values() for name in row):
        index.setdefault(name, [""] * len(index["file"]))
    for name in index.keys() - _IDENTITY_COLUMNS:
        for row_index, row in edits.items():
            index[name][row_index] = row.get(name, "")


def _get_index_rows(index: Manifest) -> list[IndexRow]:
    header = [unescape_cell(name.strip()) for name in index.columns.header]
    return [
        {name: unescape_cell(cell.strip()) for name, cell in zip(header, row.cells, strict=False)}
        for row in index.rows
    ]


def _make_row_key(file: str, clip: Clip) -> ClipKey:
    segment = clip.segment  # Times are rounded, because a spreadsheet saves fewer digits.
    end = None if segment.end is None else round(segment.end, 4)
    return os.path.realpath(file), round(segment.start or 0.0, 4), end, segment.channel
