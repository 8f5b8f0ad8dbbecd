"""Lhotse's cut, supervision and recording manifests."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from emocnn.data.columns import TableConfig, is_header_for
from emocnn.data.manifest_records import Record, RecordSet
from emocnn.data.tables import read_json_records
from emocnn.errors import CorpusError

_SUPERVISION_KEYS = ("speaker", "text", "language", "gender")
_RESERVED_KEYS = {"id", "file", "start", "end", "channel"}
_DURATION_TOLERANCE_SECONDS = 1e-3


def is_lhotse_record(record: Record) -> bool:
    if any(is_header_for("file", key, TableConfig()) for key in record.keys() - {"recording"}):
        return False
    is_cut = str(record.get("type")).endswith("Cut")
    return "id" in record and (is_cut or _is_recording(record) or _is_supervision(record))


def _is_recording(record: Record) -> bool:
    return {"sources", "sampling_rate"} <= record.keys()


def _is_supervision(record: Record) -> bool:
    return {"recording_id", "start", "duration"} <= record.keys() and "recording" not in record


def find_recording_manifest(path: Path) -> Path | None:
    """Return the recording manifest beside the supervision manifest ``path``."""
    stem = path.name.partition(".json")[0].replace("supervisions", "recordings")
    suffixes = (".jsonl.gz", ".jsonl", ".json.gz", ".json")
    candidates = (path.with_name(name + s) for name in (stem, "recordings") for s in suffixes)
    return next((c for c in candidates if c != path and c.is_file()), None)


def convert_lhotse(path: Path, items: Sequence[Record], config: TableConfig) -> RecordSet:
    """Return a record for each supervision in ``items``, and each cut or recording without one."""
    recordings = {}
    if any(map(_is_supervision, items)):
        if not (recordings_path := find_recording_manifest(path)):
            name = path.name.replace("supervisions", "recordings")
            raise CorpusError(
                f"{path} lists Lhotse supervisions, whose audio is in a recording manifest; put "
                f"{name if name != path.name else 'recordings.jsonl'} beside it"
            )
        recordings = {str(r.get("id")): r for r in read_json_records(recordings_path, config)}
    result = RecordSet()
    for number, item in enumerate(items, start=1):
        try:
            result.records += _convert_item(result, path, item, recordings) if item else ()
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field is invalid"
            raise CorpusError(f"{path}, item {number}, is not valid for Lhotse: {cause}") from None
    result.rebase_paths(path.parent)
    return result


def _convert_item(
    result: RecordSet, path: Path, item: Record, recordings: Mapping[str, Record]
) -> Iterator[Record]:
    cut: Record
    if _is_recording(item):
        cut, recording, supervisions = {}, item, [{"id": item["id"]}]
    elif _is_supervision(item):
        cut, recording, supervisions = {}, recordings.get(str(item["recording_id"]), {}), [item]
    else:
        cut, recording = item, item.get("recording") or {}
        supervisions = item.get("supervisions") or [{"id": item["id"]}]
    cut_start = cut.get("start", 0)
    cut_duration = cut.get("duration", float("inf"))
    for supervision in supervisions:
        name = f"{path}, {supervision['id']}"
        channel = supervision.get("channel", cut.get("channel"))
        if recording:
            record = _locate_audio(result, name, recording, channel)
        else:
            cause = f"the {cut['type']} has no recording" if cut else "its recording is not listed"
            record = result.add_unreadable_source(name, cause)
        # A supervision's times are relative to its cut, and may extend beyond it.
        start = supervision.get("start", 0)
        end = cut_start + min(start + supervision.get("duration", cut_duration), cut_duration)
        start = cut_start + max(start, 0)
        if start or end < recording.get("duration", 0) - _DURATION_TOLERANCE_SECONDS:
            record |= {"start": round(start, 9), "end": round(end, 9)}
        record = {"id": supervision["id"], **record}
        record |= {key: supervision.get(key) for key in _SUPERVISION_KEYS}
        for key, value in ((cut.get("custom") or {}) | (supervision.get("custom") or {})).items():
            is_taken = key in _RESERVED_KEYS or record.get(key) is not None
            record[f"custom_{key}" if is_taken else key] = value
        yield record


def _locate_audio(
    result: RecordSet, name: str, recording: Record, channel: int | list[int] | None
) -> Record:
    """Return the file and channel that hold the ``channel`` IDs of ``recording``; None is all."""
    sources = recording["sources"]
    all_channels = [channel_id for source in sources for channel_id in source["channels"]]
    channels = [channel] if isinstance(channel, int) else channel or all_channels
    source = next((s for s in sources if set(channels) <= set(s["channels"])), None)
    transforms = [t["name"] for t in recording.get("transforms") or () if t["name"] != "Resample"]
    if transforms:
        cause = f"the recording has the transform {transforms[0]}, which is not supported"
    elif not source or 1 < len(channels) < len(source["channels"]):
        cause = f"the channels {channels} are neither one channel nor all those of one file"
    elif source["type"] == "command":
        return _select_channel(result.resolve_command(name, source["source"]), source, channels)
    elif source["type"] == "file":
        return _select_channel({"file": source["source"]}, source, channels)
    else:
        cause = f"the source has the type {source['type']!r}; only local files are supported"
    return result.add_unreadable_source(name, cause)


def _select_channel(record: Record, source: Record, channels: Sequence[int]) -> Record:
    if len(channels) < len(source["channels"]):
        return record | {"channel": source["channels"].index(channels[0]) + 1}
    return record
