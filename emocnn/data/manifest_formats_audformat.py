"""audformat databases, whose tables are joined into one by file and segment."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from emocnn.data.columns import TableConfig, is_header_for, normalize_header
from emocnn.data.fixed_splits import parse_split
from emocnn.data.manifest_records import Record, RecordSet, build_split_cells
from emocnn.data.tables import read_manifest_text
from emocnn.errors import CorpusError
from emocnn.utils.text import describe_error, format_count, format_list

AUDFORMAT_NAME = "db.yaml"

_TABLE_SUFFIXES = (".parquet", ".csv")
_REQUIRED_KEYS = ("source", "usage", "tables")

type _Key = tuple[str, float, float | None]  # File, start and end.


@dataclass(frozen=True)
class _Table:
    """``group`` is the ID without its split, which the train, dev and test tables share."""

    group: str
    keys: list[_Key]
    columns: dict[str, list[Any]]


def is_audformat_header(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        text = file.read(2**22).decode("latin-1")
        return all(re.search(rf"^ *{key}:", text, re.MULTILINE) for key in _REQUIRED_KEYS)
    return False


def list_audformat_files(path: Path) -> list[Path]:
    return sorted(file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}."))


def read_audformat(path: Path, config: TableConfig) -> RecordSet:
    """Return a record for each file or segment of the database with the header ``path``."""
    database, result = _load_database(path), RecordSet()
    split_names = {name: _get_split_name(name, s.type) for name, s in database.splits.items()}
    split_cells = build_split_cells(split_names.values(), config)
    tables = []
    for table_id, table in database.tables.items():
        keys = list(_iter_keys(table))
        columns: dict[str, list[Any]] = {}
        for name, column in table.columns.items():
            columns |= _convert_column(database, name, column, table.df[name], config)
        cells = split_cells.get(split_names.get(table.split_id, ""), {})
        columns = {name: [cell] * len(keys) for name, cell in cells.items()} | columns
        group = ".".join(word for word in table_id.split(".") if not parse_split(word))
        tables.append(_Table(group or table_id, keys, columns))
    tables = _rename_conflicting_columns(path, tables, result.messages)
    values: dict[_Key, Record] = defaultdict(dict)
    for table in tables:
        for name, column in table.columns.items():
            for key, value in zip(table.keys, column, strict=True):
                if value is not None:
                    values[key][name] = value
    keys = _select_keys(tables, config)
    for key in keys:
        file, start, end = key
        times = {"start": start, "end": end} if start or end is not None else {}
        result.records.append(values.get((file, 0, None), {}) | values.get(key, {}))
        result.records[-1] |= {"file": file, **times}
    if ignored := {key for key in values if key[1:] != (0, None)}.difference(keys):
        count = format_count(len(ignored), "segment")
        result.messages.append(f"Ignoring {count} of {path} that only tables without labels list")
    return result


def _load_database(path: Path) -> Any:
    """Load a copy without pickles or YAML tags, because audformat would execute their code."""
    if not is_audformat_header(path):
        raise CorpusError(f"{path} is not an audformat header: it needs source, usage and tables")
    import audformat
    import yaml

    try:
        header = yaml.safe_load(read_manifest_text(path, "utf-8"))
        header = next(iter(header.values())) if len(header) == 1 else header  # The legacy layout.
        with tempfile.TemporaryDirectory() as directory:
            shutil.copyfile(path, Path(directory, AUDFORMAT_NAME))
            for table_id in [*(header.get("misc_tables") or ()), *header["tables"]]:
                # with_name raises ValueError for an ID that would leave the directory.
                files = (path.with_name(f"{path.stem}.{table_id}{s}") for s in _TABLE_SUFFIXES)
                if not (file := next(filter(Path.is_file, files), None)):
                    raise CorpusError(
                        f"{path}: the table {table_id} has no Parquet or CSV file, and pickles are "
                        "never loaded; write one with db.save(root, storage_format='parquet')"
                    )
                shutil.copyfile(file, Path(directory, f"db.{table_id}{file.suffix}"))
            return audformat.Database.load(directory, load_data=True)
    except CorpusError:
        raise
    except Exception as error:  # audformat passes on those of yaml, pandas and pyarrow.
        cause = f"it has no {error}" if isinstance(error, KeyError) else describe_error(error)
        raise CorpusError(f"{path} cannot be read as an audformat database: {cause}") from None


def _get_split_name(split_id: str, split_type: str) -> str:
    return split_id if parse_split(split_id) == parse_split(split_type) else split_type


def _iter_keys(table: Any) -> Iterator[_Key]:
    if not table.is_segmented:
        return ((file, 0.0, None) for file in table.files)
    return zip(table.files, _list_values(table.starts), _list_values(table.ends), strict=True)


def _list_values(series: Any) -> list[Any]:
    """Return the values of a pandas series or index, with seconds for times and None for NA."""
    return [
        None if is_missing else value.total_seconds() if isinstance(value, timedelta) else value
        for value, is_missing in zip(series.tolist(), series.isna().tolist(), strict=True)
    ]


def _convert_column(
    database: Any, name: str, column: Any, series: Any, config: TableConfig
) -> dict[str, list[Any]]:
    """Return the column ``name``, and the attributes of its scheme's labels, such as gender."""
    values, scheme = _list_values(series), column.scheme
    attributes: dict[str, dict[Any, Any]] = defaultdict(dict)
    if scheme and scheme.uses_table:
        frame = database.misc_tables[scheme.labels].df
        for header in frame:
            attributes[header] = dict(zip(frame.index, _list_values(frame[header]), strict=True))
    elif scheme and isinstance(labels := scheme.labels, dict):
        if is_header_for("label", name, config) and all(
            isinstance(key, int) and isinstance(value, str) for key, value in labels.items()
        ):
            return {name: list(map(labels.get, values))}
        for label, entry in labels.items():
            for header, value in entry.items() if isinstance(entry, dict) else ():
                attributes[header][label] = value
    return {str(h): list(map(a.get, values)) for h, a in attributes.items()} | {name: values}


def _rename_conflicting_columns(
    path: Path, tables: Sequence[_Table], messages: list[str]
) -> list[_Table]:
    """Prefix a column's name with its table's group if two tables disagree on one of its values."""
    conflicts = _find_conflicts(tables)
    renamed = [
        _Table(
            table.group,
            table.keys,
            {f"{table.group}.{n}" if n in conflicts else n: v for n, v in table.columns.items()},
        )
        for table in tables
    ]
    for name, file in _find_conflicts(renamed).items() if conflicts else ():
        raise CorpusError(f"{path}: two tables have different values of {name} for {file}")
    for name in conflicts:
        names = dict.fromkeys(f"{table.group}.{name}" for table in tables if name in table.columns)
        messages.append(
            f"The tables of {path} disagree on {name}, so it is the columns "
            f"{format_list(names, 8)}; select one with --column FIELD=NAME"
        )
    return renamed


def _find_conflicts(tables: Sequence[_Table]) -> dict[str, str]:
    """Map each column that has two values for one key to the file of such a key."""
    values: dict[str, dict[_Key, Any]] = defaultdict(dict)
    return {
        name: key[0]
        for table in tables
        for name, column in table.columns.items()
        for key, value in zip(table.keys, column, strict=True)
        if value is not None and values[name].setdefault(key, value) != value
    }


def _select_keys(tables: Sequence[_Table], config: TableConfig) -> list[_Key]:
    """Return each file's keys in the tables with targets, else its segments, else its own key."""
    requested = [config.get_header(name) or name for name in (*config.targets, *config.votes)]
    headers = set(map(normalize_header, requested or [config.get_header("label") or ""])) - {""}

    def is_target(name: str) -> bool:
        return (
            normalize_header(name) in headers if headers else is_header_for("label", name, config)
        )

    all_keys = [key for table in tables for key in table.keys]
    target_keys = [
        key for table in tables if any(map(is_target, table.columns)) for key in table.keys
    ]
    selected: dict[_Key, None] = {}
    for keys in (target_keys, [key for key in all_keys if key[1:] != (0, None)], all_keys):
        covered_files = {file for file, _, _ in selected}
        selected |= dict.fromkeys(key for key in keys if key[0] not in covered_files)
    return list(selected)
