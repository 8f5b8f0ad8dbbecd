"""Recognizes a standard corpus by its layout, and joins its label files to its audio files."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from emocnn.audio.source import AudioSource
from emocnn.callbacks import Observer
from emocnn.config import DataConfig
from emocnn.data.columns import TableConfig, format_header, map_columns, normalize_header
from emocnn.data.corpora import normalize_corpus_name
from emocnn.data.corpus_layouts import LAYOUTS, CorpusLayout, Record
from emocnn.data.labels import find_classes, rename_classes
from emocnn.data.manifest import parse_manifest
from emocnn.data.tables import Table
from emocnn.data.types import Clip, CorpusProtocol
from emocnn.data.votes import assign_majority_labels
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.text import format_count, format_list

_MAX_LABEL_LEVELS = 3  # IEMOCAP's labels are three directories above its audio.
_RATING_ALIASES = (
    ("arousal", "activation", "emoact"),
    ("valence", "emoval"),
    ("dominance", "emodom"),
)


def load_standard_corpus(
    files: Sequence[str], config: DataConfig, observer: Observer, directory: Path | None = None
) -> list[Clip]:
    """Return a clip for each of ``files`` that a standard corpus lists, or none if it is not one.

    Args:
        directory: The input whose audio ``files`` are. If it also contains the labels, the clips
            whose audio is missing are returned too, so that they are reported.

    Raises:
        CorpusError: A label file is invalid, or ``files`` are not those of ``config.corpus``.
    """
    if not (layout := _select_layout(files, config)):
        return []
    if not files:
        raise UsageError(f"--corpus {config.corpus} needs the corpus's directory or audio files")
    paths = _find_label_files(layout, files)
    if layout.label_globs and not paths:
        cause = f"{layout.label_globs[0]} was not found in a directory above {files[0]}"
        if config.corpus:
            raise CorpusError(f"{layout.title}'s {cause}; unpack the labels beside the audio")
        observer.note(f"The file names are {layout.title}'s, but its {cause}")
        return []
    clips = _join_records(layout, paths, files, config, observer, directory)
    if not clips:
        raise CorpusError(
            f"{layout.title}'s labels list none of the audio files, such as {files[0]}; keep the "
            "corpus's directories and file names, or pass --labels MANIFEST"
        )
    if unlisted := sorted(set(files).difference(clip.file for clip in clips)):
        count = format_count(len(unlisted), "audio file")
        observer.note(f"Ignoring {count} that {layout.title} does not list, such as {unlisted[0]}")
    if len({clip.fold for clip in clips}) == 1:  # A single session cannot be left out.
        clips = [replace(clip, fold=None) for clip in clips]
    clips, class_clauses = _apply_default_classes(layout, clips, config, observer)
    protocol = _build_protocol(layout, class_clauses, paths, config)
    corpus = str(directory or "")
    return [replace(clip, corpus=corpus, protocol=protocol) for clip in clips]


def find_label_file_corpus(path: Path) -> str | None:
    """Return the title of the standard corpus whose label files are named like ``path``."""
    for layout in LAYOUTS.values():
        if any(path.match(pattern, case_sensitive=False) for pattern in layout.label_globs):
            return layout.title
    return None


def _select_layout(files: Sequence[str], config: DataConfig) -> CorpusLayout | None:
    """Return the layout that ``config`` names, or else the one that most ``files`` match."""
    if config.corpus is not None:
        layouts = {normalize_corpus_name(name): layout for name, layout in LAYOUTS.items()}
        return layouts.get(normalize_corpus_name(config.corpus))
    paths = [os.path.splitext(os.path.abspath(file))[0].replace(os.sep, "/") for file in files]
    for layout in LAYOUTS.values():
        pattern = re.compile(f"{layout.path_pattern}$", re.IGNORECASE)
        if 2 * sum(map(bool, map(pattern.search, paths))) > len(paths):
            return layout
    return None


def _find_label_files(layout: CorpusLayout, files: Sequence[str]) -> list[Path]:
    """Search the directories of ``files`` and those above. Of equal names, the nearest is used."""
    parents = dict.fromkeys(map(os.path.dirname, files))
    roots = dict.fromkeys(
        os.path.normpath(os.path.join(parent, *[os.pardir] * level))
        for level in range(_MAX_LABEL_LEVELS + 1)
        for parent in parents
    )
    paths: dict[str, Path] = {}
    for root in map(Path, roots):
        for pattern in layout.label_globs:
            for path in sorted(root.glob(pattern, case_sensitive=False)):
                if path.is_file() and not path.name.startswith("."):
                    paths.setdefault(path.name.lower(), path)
    return sorted(paths.values())


def _join_records(
    layout: CorpusLayout,
    paths: Sequence[Path],
    files: Sequence[str],
    config: DataConfig,
    observer: Observer,
    directory: Path | None,
) -> list[Clip]:
    """Return the clips that the label files at ``paths`` list, in their order."""
    # Of several files for one clip, MELD's recut, whose name is longer, is preferred.
    ranked = sorted(files, key=lambda file: (-len(Path(file).stem), file.lower().endswith(".mp4")))
    files_by_key = {layout.get_key(file).lower(): file for file in reversed(ranked)}
    clips, unmatched_paths = [], []
    for path in paths or [directory or Path()]:
        records = list(layout.read_records(path, files, config))
        found = [files_by_key.get(record.key.lower()) for record in records]
        is_inside = directory and Path(os.path.abspath(path)).is_relative_to(
            os.path.abspath(directory)
        )
        if not (sibling := next(filter(None, found), None)):
            unmatched_paths += [str(path)] if records and is_inside else []
            continue
        parent, suffix = os.path.dirname(sibling), os.path.splitext(sibling)[1]
        rows = _parse_records(layout, path, records, config)
        for record, file, clip in zip(records, found, rows, strict=True):
            if file or is_inside:
                name = file or os.path.join(parent, os.path.basename(record.key) + suffix)
                clips.append(replace(clip, source=AudioSource(name)))
    if unmatched_paths and clips:
        observer.note(f"Ignoring {format_list(unmatched_paths, 3)}: none of the audio was found")
    return assign_majority_labels(clips)


def _parse_records(
    layout: CorpusLayout, path: Path, records: Sequence[Record], config: DataConfig
) -> list[Clip]:
    """Parse ``records`` as a manifest, so that ``--column`` and ``--target`` apply to them."""
    header = list(records[0].cells)
    columns = dict.fromkeys(layout.ignored_fields, "") | _match_ratings(config.targets, header)
    table_config = TableConfig.from_data_config(config)
    table_config = replace(table_config, columns={**columns, **table_config.columns}, votes=())
    rows = [(record.line_number, list(record.cells.values())) for record in records]
    mapping = map_columns(path, header, table_config)
    for field, name in mapping.unmatched_headers.items():
        raise CorpusError(
            f"{layout.title} has no column {name} for --column {field}; {path.name} provides "
            f"{format_header(header)}"
        )
    clips = [row.clip for row in parse_manifest(Table(path, mapping, rows)).rows]
    if not config.votes:
        return clips
    return [
        replace(clip, label=None, votes=dict(record.votes or {}) or None)
        for clip, record in zip(clips, records, strict=True)
    ]


def _match_ratings(targets: Iterable[str], header: Sequence[str]) -> dict[str, str]:
    """Map each of ``targets`` to the corpus's header for that rating, as arousal to EmoAct."""
    return {
        target: name
        for aliases in _RATING_ALIASES
        for target in targets
        for name in header
        if {normalize_header(target), normalize_header(name)}.issubset(aliases)
    }


def _apply_default_classes(
    layout: CorpusLayout, clips: list[Clip], config: DataConfig, observer: Observer
) -> tuple[list[Clip], list[str]]:
    """Merge and omit classes as the usual task does, except those that an option names.

    Returns:
        The clips, and the clauses that describe their targets.
    """
    if config.targets:
        return clips, [f"ratings of {', '.join(config.targets)}"]
    if header := TableConfig.from_data_config(config).get_header("label"):
        return clips, [f"labels from the column {header}"]
    codes, clauses = layout.labels_by_code, ["raters' votes"] if config.votes else []

    def resolve_names(*names: str) -> set[str]:
        return {label for name in names for label in find_classes(str(name), codes.values(), codes)}

    targets = resolve_names(*config.map_label.values())
    named = targets | resolve_names(*config.votes, *(config.classes or ()), *config.map_label)
    merges = {old: new for old, new in layout.default_merges.items() if old not in named}
    omitted = set()
    if layout.default_classes and not (config.votes or config.classes):
        omitted = set(codes.values()).difference(layout.default_classes, merges, named)
        added = sorted(targets.difference(layout.default_classes))
        clauses.append(" and ".join([f"the usual {len(layout.default_classes)} classes", *added]))
    clauses += [f"{old} merged into {new}" for old, new in merges.items()]
    if counts := Counter(clip.label for clip in clips if clip.label in omitted):
        listed = ", ".join(f"{label} {count:,}" for label, count in counts.most_common())
        observer.note(f"{layout.title}'s usual task omits {listed}; select them with --classes")
    renames = {**merges, **dict.fromkeys(omitted)}
    if not renames:
        return clips, clauses
    clips = [rename_classes(replace(c, label=None) if c.votes else c, renames) for c in clips]
    return assign_majority_labels(clips), clauses


def _build_protocol(
    layout: CorpusLayout, clauses: Sequence[str], paths: Sequence[Path], config: DataConfig
) -> CorpusProtocol:
    has_custom_folds = TableConfig.from_data_config(config).get_header("fold") is not None
    return CorpusProtocol(
        layout.title,
        ", ".join([layout.title, *clauses]),
        layout.labels_by_code,
        "" if has_custom_folds else layout.fold_description,
        tuple(map(str, paths)),
    )
