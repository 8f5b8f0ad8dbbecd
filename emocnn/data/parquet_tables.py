"""Parquet tables, with Hugging Face's ``Audio`` and ``ClassLabel`` features."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emocnn.audio.source import AudioSource
from emocnn.data.cells import format_cell
from emocnn.data.columns import TableConfig, is_header_for, is_used_column, normalize_header
from emocnn.data.embedded_audio import (
    find_container,
    get_payload_field,
    list_audio_cells,
    open_parquet,
)
from emocnn.errors import CorpusError
from emocnn.utils.text import describe_error

_MAX_CARD_DEPTH = 3
_MAX_CARD_BYTES = 2**20


@dataclass(frozen=True)
class ParquetTable:
    """The cells of each of the columns in ``header``.

    Attributes:
        audio_column: The column of embedded audio or paths, whose cells may be keys of ``sources``.
        omitted_columns: The unused nested or binary columns, which were not read.
    """

    header: list[str]
    columns: list[list[str]]
    audio_column: str | None
    sources: dict[str, AudioSource]
    omitted_columns: list[str]


def read_parquet_table(path: Path, config: TableConfig) -> ParquetTable:
    """Read ``path`` without its audio. Raise ``CorpusError`` if it is invalid."""
    from pyarrow import ArrowException, types

    try:
        file = open_parquet(path)
        schema = file.schema_arrow
        if duplicates := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise CorpusError(f"{path} has two columns named {duplicates[0]}; rename one")
        features = _load_features(path, schema)
        audio_column = _select_audio_column(
            path, _list_audio_columns(schema, features, config), config
        )
        table = ParquetTable([], [], audio_column, {}, [])
        for name, column_type in zip(schema.names, schema.types, strict=True):
            if name == audio_column:
                audio = list_audio_cells(path, file, name)
                table.sources.update({a.name: a for a in audio if isinstance(a, AudioSource)})
                cells = [a.name if isinstance(a, AudioSource) else a for a in audio]
            elif types.is_nested(column_type) or get_payload_field(column_type) is not None:
                has_file_column = audio_column or config.get_header("file")
                is_superseded = has_file_column and is_header_for("file", name, TableConfig())
                if is_used_column(name, config) and not is_superseded:
                    raise CorpusError(
                        f"{path}: column {name!r} has the nested or binary type {column_type}; "
                        "a manifest needs one value in each cell"
                    )
                table.omitted_columns.append(name)
                continue
            else:
                cells = _read_column(path, file, name, features.get(name) or {})
            table.header.append(name)
            table.columns.append(cells)
    except (ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        raise CorpusError(f"{path} cannot be read as Parquet: {describe_error(error)}") from None
    return table


def has_audio_column(path: Path) -> bool | None:
    """Return whether ``path`` has a column of embedded audio or paths; None if it is unreadable."""
    from pyarrow import ArrowException

    with suppress(ArrowException, OSError):
        schema = open_parquet(path).schema_arrow
        return bool(_list_audio_columns(schema, _load_features(path, schema), TableConfig()))
    return None


def find_embedded_sources(names: Iterable[str]) -> dict[str, AudioSource]:
    """Return the sources of those ``names`` that are rows of Parquet files, as in a saved index."""
    names_by_container = defaultdict(list)
    for name in names:
        if container := find_container(name):
            names_by_container[container].append(name)
    found: dict[str, AudioSource] = {}
    for container, members in names_by_container.items():
        sources = read_parquet_table(Path(container), TableConfig({"label": ""})).sources
        by_path = {os.path.normpath(name): source for name, source in sources.items()}
        found |= {
            name: by_path[key] for name in members if (key := os.path.normpath(name)) in by_path
        }
    return found


def _list_audio_columns(
    schema: Any, features: Mapping[str, Mapping[str, Any]], config: TableConfig
) -> list[str]:
    def is_audio(name: str, column_type: Any) -> bool:
        if not (payload_field := get_payload_field(column_type)):
            return payload_field == "" and is_header_for("file", name, config)
        # Images and documents are stored in the same struct.
        return features.get(name, {}).get("_type", "Audio") in ("Audio", "Video")

    return [n for n, t in zip(schema.names, schema.types, strict=True) if is_audio(n, t)]


def _select_audio_column(path: Path, names: Sequence[str], config: TableConfig) -> str | None:
    if header := config.get_header("file"):
        return next((n for n in names if normalize_header(n) == normalize_header(header)), None)
    names = [name for name in names if name == "audio"] or names
    if len(names) > 1:
        raise CorpusError(
            f"{path} has the audio columns {' and '.join(map(repr, names))}; "
            "choose with --column file=NAME"
        )
    return names[0] if names else None


def _read_column(path: Path, file: Any, name: str, feature: Mapping[str, Any]) -> list[str]:
    from pyarrow import types

    column = file.read([name], use_threads=False).column(0)
    if types.is_float32(column.type):  # Keeps 1.61 from becoming 1.6100000143.
        column = column.cast("string").cast("float64")
    values, class_names = column.to_pylist(), feature.get("names")
    if not (isinstance(class_names, list) and types.is_integer(column.type)):
        return list(map(format_cell, values))
    cells: dict[int | None, str] = dict(enumerate(map(str, class_names)))
    cells |= {None: "", -1: ""}  # Hugging Face's index of a missing label.
    for number, value in enumerate(values, start=1):
        if value not in cells:
            raise CorpusError(
                f"{path}, row {number}: column {name!r} has the class index {value}, but its "
                f"ClassLabel has {len(class_names)} names"
            )
    return [cells[value] for value in values]


def _load_features(path: Path, schema: Any) -> dict[str, dict[str, Any]]:
    """Return Hugging Face's description of each column, from the schema or the dataset card."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    for directory in Path(os.path.abspath(path)).parents[:_MAX_CARD_DEPTH]:
        if os.path.isfile(card_path := directory / "README.md"):
            return _load_card_features(card_path, schema.names)
    return {}


def _load_card_features(card_path: Path, header: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the class names in a dataset card, if all configurations with ``header`` agree."""
    import yaml

    candidates = []
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        with card_path.open("rb") as file:
            card = file.read(_MAX_CARD_BYTES)
        info = yaml.safe_load(card.removeprefix(b"---").partition(b"\n---")[0])["dataset_info"]
        for configuration in info if isinstance(info, list) else [info]:
            data_types = {f["name"]: dict(f).get("dtype") for f in configuration["features"]}
            if data_types.keys() == set(header):
                candidates.append(
                    {
                        name: {"names": _list_class_names(data_type["class_label"]["names"])}
                        for name, data_type in data_types.items()
                        if isinstance(data_type, dict) and "class_label" in data_type
                    }
                )
    return candidates[0] if candidates and all(c == candidates[0] for c in candidates) else {}


def _list_class_names(names: list[str] | dict[Any, str]) -> list[str]:
    return names if isinstance(names, list) else [names[key] for key in sorted(names, key=int)]
