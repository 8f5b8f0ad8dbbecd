"""Validation of output paths. By default a command replaces only emocnn's own outputs."""

import csv
import errno
import io
import json
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, NamedTuple

from emocnn.audio.containers import AUDIO_SUFFIXES, has_container_header
from emocnn.errors import UsageError
from emocnn.utils.atomic_io import PathLike, is_device, probe_write, stat_writable_file

OutputKind = Literal[
    "model",
    "onnx",
    "evaluation",
    "predictions",
    "page",
    "review",
    "plot",
    "results",
    "summary",
    "journal",
]
type Recognizer = Callable[[Path], bool]
type Output = PathLike | tuple[PathLike | None, OutputKind | Recognizer] | None

PLOT_CREATOR = "emocnn"
JOURNAL_PREFIX = b"emocnn journal "

_BINARY_FORMATS = (
    "7z arrow avro bmp bz2 db doc docx dta duckdb feather gif gz h5 hdf5 jpeg jpg mat npy npz "
    "numbers ods odt onnx orc parquet pdf pickle pkl png ppt pptx pq pt rdata rds safetensors "
    "sas7bdat sav sqlite sqlite3 tar tgz tif tiff webp xls xlsb xlsm xlsx xz zip zst"
)
_TEXT_FORMATS = (
    "arff ass cha csv ctm dfxp eaf exb htm html ini ipynb json json5 jsonl lab lrc markdown md "
    "ndjson psv rst rtf rttm sbv scc sql srt ssa stm sub svg tab tex textgrid toml trs tsv ttml "
    "vtt xhtml xml yaml yml"
)
BINARY_FORMAT_SUFFIXES = frozenset(f".{name}" for name in _BINARY_FORMATS.split())
_FORMAT_SUFFIXES = BINARY_FORMAT_SUFFIXES | {f".{name}" for name in _TEXT_FORMATS.split()}

_HEADER_BYTES = 2**18
# FFmpeg's names for the formats whose signatures has_container_header does not know.
_PROBED_FORMATS = "aac,ac3,amr,ape,asf,dts,eac3,flv,loas,mp3,mpeg,mpegts,rm,tta,voc,wv"
_PREDICTION_COLUMNS = {"file", "speaker", "fold", "system"}
_OPTIONAL_PREDICTION_COLUMNS = {"label", "predicted", "start", "end", "channel", "seed"}


def validate_output(
    output: Path,
    inputs: Iterable[PathLike] = (),
    kind: OutputKind | Recognizer | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Raise ``UsageError`` if ``output`` is not writable, or if writing it would lose data.

    Args:
        kind: An existing file may be replaced if it is empty or is recognized as this kind.
        overwrite: Allow replacing any other file too, except audio or one of ``inputs``.
    """
    if os.path.isdir(output):
        raise UsageError(f"{output} is a directory; give the path of a file")
    remedy = "choose another output path"
    try:
        if is_device(output):
            if not os.access(output, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return
        real_path = Path(os.path.realpath(output))
        if os.path.exists(output) and any(map(output.samefile, filter(os.path.exists, inputs))):
            raise UsageError(f"{output} is one of the inputs; {remedy}")
        if AUDIO_SUFFIXES & {output.suffix.lower(), real_path.suffix.lower()}:
            raise UsageError(f"{output} has an audio suffix; {remedy}")
        status = stat_writable_file(output)
        if status and status.st_size and not (kind and is_recognized(output, kind)):
            if _contains_audio(output):
                raise UsageError(f"{output} contains audio; {remedy}")
            if not overwrite:
                content = "data that this command did not write"
                if existing_kind := detect_output_kind(output):
                    content = _OUTPUT_FORMATS[existing_kind].description
                raise UsageError(
                    f"{output} contains {content}; {remedy}, or add --overwrite to replace it"
                )
        if isinstance(kind, str) and (suffixes := _OUTPUT_FORMATS[kind].suffixes):
            validate_suffix(output, suffixes)
        probe_write(real_path)
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror or error}") from None


def validate_outputs(
    outputs: Iterable[Output], inputs: Sequence[PathLike], *, overwrite: bool = False
) -> None:
    """Call ``validate_output`` for each path or (path, kind), and require distinct paths.

    A path of None is skipped.
    """
    real_paths = set()
    for output in outputs:
        path, kind = output if isinstance(output, tuple) else (output, None)
        if path is None:
            continue
        validate_output(Path(path), inputs, kind, overwrite=overwrite)
        if (real_path := os.path.realpath(path)) in real_paths and not is_device(Path(path)):
            raise UsageError(f"{path} is given for two outputs; use a separate path for each")
        real_paths.add(real_path)


def validate_suffix(path: Path, supported: Collection[str]) -> None:
    """Raise ``UsageError`` if the suffix implies an unsupported format. ``.txt`` implies none."""
    if (suffix := path.suffix.lower()) in _FORMAT_SUFFIXES and suffix not in supported:
        raise UsageError(
            f"{path}: this output cannot be written as {suffix}; use {', '.join(supported)}"
        )


def is_recognized(path: Path, kind: OutputKind | Recognizer) -> bool:
    """Return whether the existing file at ``path`` parses as an output of ``kind``."""
    try:
        return (_OUTPUT_FORMATS[kind].recognizer if isinstance(kind, str) else kind)(path)
    except ValueError, RecursionError, csv.Error:
        return False


def detect_output_kind(path: Path) -> OutputKind | None:
    """Return the kind of the existing file at ``path``, or None if emocnn did not write it."""
    return next((kind for kind in _OUTPUT_FORMATS if is_recognized(path, kind)), None)


def _contains_audio(path: Path) -> bool:
    """Detect audio, including corrupt audio, by content and not by suffix."""
    import av

    header = _read_header(path)
    if has_container_header(header) and b"\0" in header:  # Plain text can start with "FORM" too.
        return True
    options = {"format_whitelist": _PROBED_FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(header), "r", options=options) as container:
            return bool(container.streams.audio and next(container.decode(audio=0), None))
    except av.FFmpegError:
        return False


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _is_checkpoint(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            return "emocnn" in (file.metadata() or {})
    except SafetensorError:
        return False


def _is_exported_model(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        return False
    keys = {entry.key for entry in model.metadata_props}
    return keys >= {"classes", "architecture", "features", "conditioning"}


def _is_evaluation(path: Path) -> bool:
    if b'"emocnn_version"' not in _read_header(path):  # Avoids parsing a large unrelated file.
        return False
    content = json.loads(path.read_bytes())
    return isinstance(content, dict) and content.keys() >= {"emocnn_version", "protocol", "systems"}


def _is_evaluation_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8", newline="") as file:
        header = next(csv.reader([file.readline(2**20)]), [])
    predicted = {name for name in header if name.startswith("predicted")}
    ratings = {name.removeprefix("predicted_") for name in predicted}
    known = _PREDICTION_COLUMNS | _OPTIONAL_PREDICTION_COLUMNS | predicted | ratings
    has_only_known = all(name.removeprefix("'") in known or name[:2] == "p_" for name in header)
    return bool(predicted) and _PREDICTION_COLUMNS.issubset(header) and has_only_known


def _is_page(title: str, path: Path) -> bool:
    lines = _read_header(path).decode(errors="replace").strip().splitlines()
    return lines[:1] == ["<!doctype html>"] and f"<title>{title}</title>" in lines


def _is_plot(path: Path) -> bool:
    # A document that embeds a plot may repeat its metadata, so match matplotlib's preamble too.
    header, creator = _read_header(path), PLOT_CREATOR.encode()
    if header.startswith(b"\x89PNG"):
        return b"tEXtSoftware\0%s" % creator in header
    if header.startswith(b"%PDF-1.4\n%\xac\xdc \xab\xba"):
        return b"/Creator (%s)" % creator in path.read_bytes()
    is_svg = header.startswith(b'<?xml version="1.0" encoding="utf-8" standalone="no"?>')
    return is_svg and b"<dc:title>%s</dc:title>" % creator in header


def _is_journal(path: Path) -> bool:
    return _read_header(path).startswith(JOURNAL_PREFIX)


def _call_reader(function_name: str, path: Path) -> bool:
    # Resolved at call time: these recognizers need the result writers, which are in a later layer.
    return bool(resolve_name(f"emocnn.reports.readers:{function_name}")(path))


class _OutputFormat(NamedTuple):
    description: str
    recognizer: Recognizer
    suffixes: tuple[str, ...] = ()  # If given, the suffix of any other format is rejected.


_OUTPUT_FORMATS: dict[OutputKind, _OutputFormat] = {
    "model": _OutputFormat("a model", _is_checkpoint),
    "onnx": _OutputFormat("an exported model", _is_exported_model),
    "evaluation": _OutputFormat("an evaluation", _is_evaluation, (".json",)),
    "predictions": _OutputFormat(
        "an evaluation's predictions", _is_evaluation_predictions, (".csv",)
    ),
    "page": _OutputFormat(
        "an evaluation's report", partial(_is_page, "emocnn evaluation"), (".html", ".htm")
    ),
    "review": _OutputFormat("a review page", partial(_is_page, "emocnn review")),
    "plot": _OutputFormat("a plot", _is_plot),
    "results": _OutputFormat(
        "predictions or timed labels", partial(_call_reader, "is_results_file")
    ),
    "summary": _OutputFormat("a summary of speakers", partial(_call_reader, "is_summary_file")),
    "journal": _OutputFormat("the progress of an interrupted run", _is_journal),
}
