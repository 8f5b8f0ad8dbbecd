"""The layouts of standard corpora: where each keeps its labels, and a reader that parses them."""

import io
import os
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

from emocnn.config import DataConfig
from emocnn.data.cells import normalize_name
from emocnn.data.columns import TableConfig, format_header, normalize_header
from emocnn.data.corpora import MSP_CLASSES, zip_words
from emocnn.data.fixed_splits import parse_split, split_by_directory
from emocnn.data.labels import get_canonical_class
from emocnn.data.tables import get_cell, read_manifest_text, read_table
from emocnn.data.types import Clip
from emocnn.errors import CorpusError

_AIBO_CLASSES = zip_words("a e n p r", "anger emphatic neutral positive rest")
_AIBO_BINARY_CLASSES = zip_words("neg idl", "negative idle")
_AIBO_LINE = re.compile(r"(((ohm|mont)_\d+)_\S+)\s+(\w+)(?:\s+(\S+))?", re.IGNORECASE)
_IEMOCAP_CLASSES = zip_words(
    "ang dis exc fea fru hap neu oth sad sur",
    "anger disgust excitement fear frustration happiness neutral other sadness surprise",
)
_IEMOCAP_TURN = re.compile(
    r"\[[^\]]*\]\s+(?P<turn>(?P<dialogue>Ses0(?P<session>\d)[FM]_(?P<scenario>impro|script)\w+)"
    rf"_(?P<gender>[FM])\w+)\s+(?P<code>xxx|{'|'.join(_IEMOCAP_CLASSES)})\s+"
    r"\[(?P<valence>[^,]*),(?P<arousal>[^,]*),(?P<dominance>[^,]*)\]"
)
_IEMOCAP_VOTE = re.compile(r"C-E\d+:([^(]*)")  # C-F1 and C-M1 are the actors' self-assessments.
_MELD_RECUT_PREFIX = "final_videos_test"
_MSP_DETAIL_NAME = "labels_detailed.csv"
_ESD_CLASSES = ("neutral", "angry", "happy", "sad", "surprise")  # In the order of their numbers.
_ESD_CLASS_SIZE, _ESD_DEV_SIZE, _ESD_TEST_SIZE = 350, 20, 30
_ESD_FEMALE_SPEAKERS = {1, 2, 3, 7, 9, 15, 16, 17, 18, 19}
_ESD_STEM = r"00(?:0[1-9]|1\d|20)_00[01]\d{3}"


class Record(NamedTuple):
    """One clip of a corpus, as a manifest row.

    Attributes:
        key: What ``CorpusLayout.get_key`` returns for the clip's audio file.
        cells: The cells by header. Those that are no field of a manifest become metadata.
    """

    line_number: int
    key: str
    cells: dict[str, str]
    votes: Mapping[str, float] | None = None


def _get_stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


@dataclass(frozen=True)
class CorpusLayout:
    """A corpus as it is distributed.

    Attributes:
        path_pattern: A regular expression for the end of an audio file's path, without suffix.
        label_globs: The label files, relative to a directory above the audio; the usual one first.
        read_records: Parses one label file, given all audio files. Without ``label_globs``, it is
            called once, with their directory.
        default_classes: The classes of the usual task, if it omits some.
        default_merges: The classes that the usual task merges into another.
        ignored_fields: Manifest fields whose usual headers mean something else here.
    """

    title: str
    path_pattern: str
    label_globs: Sequence[str]
    read_records: Callable[[Path, Sequence[str], DataConfig], Iterator[Record]]
    get_key: Callable[[str], str] = _get_stem
    labels_by_code: Mapping[str, str] = field(default_factory=dict)
    default_classes: Sequence[str] = ()
    default_merges: Mapping[str, str] = field(default_factory=dict)
    ignored_fields: Sequence[str] = ()
    fold_description: str = ""


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the non-empty lines of a file whose syntax is ASCII, with their numbers."""
    with path.open("rb") as file:
        has_byte_order_mark = file.read(3).startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE))
    # Latin-1 decodes any byte of the raters' comments, which are not used.
    text = read_manifest_text(path, None if has_byte_order_mark else "latin-1")
    lines = enumerate(map(str.strip, io.StringIO(text, newline=None)), start=1)
    return ((number, line) for number, line in lines if line)


def _read_csv(
    path: Path, config: DataConfig, *required: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the numbered, non-empty rows, with the ``required`` headers spelled as given here."""
    table = read_table(path, TableConfig({"file": required[0]}, config.encoding))
    spellings = {normalize_header(name): name for name in required}
    header = [spellings.get(normalize_header(name), name.strip()) for name in table.columns.header]
    if missing := [name for name in required if name not in header]:
        raise CorpusError(f"{path} has no column {missing[0]}; it has {format_header(header)}")
    for number, row in table.rows:
        if any(map(str.strip, row)):
            yield number, {name: get_cell(row, index) for index, name in enumerate(header)}


def _read_aibo(path: Path, files: Sequence[str], config: DataConfig) -> Iterator[Record]:
    """Read the five-class labels, with the two-class labels in the column ``2cl``."""
    five_class_path = path.with_name(path.name.replace("2cl", "5cl"))
    binary_path = path.with_name(path.name.replace("5cl", "2cl"))
    if path != five_class_path and five_class_path.is_file():
        return
    binary_records = _parse_aibo_labels(binary_path) if binary_path.is_file() else ()
    binary_labels = {record.key: record.cells["label"] for record in binary_records}
    for record in _parse_aibo_labels(path):
        if binary_labels:
            record.cells["2cl"] = binary_labels.get(record.key, "")
        yield record


def _parse_aibo_labels(path: Path) -> Iterator[Record]:
    classes = _AIBO_BINARY_CLASSES if "2cl" in path.name else _AIBO_CLASSES
    for number, line in _read_lines(path):
        if not (match := _AIBO_LINE.fullmatch(line)) or match[4].lower() not in classes:
            raise CorpusError(
                f"{path}, line {number}: expected a chunk name, one of "
                f"{', '.join(classes).upper()} and a confidence, not {line[:60]!r}"
            )
        chunk, speaker, school, code, confidence = match.groups("")
        split = "train" if school.lower() == "ohm" else "test"
        cells = {"label": classes[code.lower()], "speaker": speaker, "split": split}
        yield Record(number, chunk, cells | {"school": school, "confidence": confidence})


def _read_iemocap(path: Path, files: Sequence[str], config: DataConfig) -> Iterator[Record]:
    """Read a dialogue's turns. Each evaluator has one vote, divided among the classes named."""
    records: list[Record] = []
    votes: dict[str, float] = {}
    for number, line in _read_lines(path):
        if turn := _IEMOCAP_TURN.fullmatch(line):
            cells = {
                "label": _IEMOCAP_CLASSES.get(turn["code"], ""),
                "speaker": f"Ses0{turn['session']}{turn['gender']}",
                "fold": f"session{turn['session']}",
                "gender": "female" if turn["gender"] == "F" else "male",
                "scenario": "improvised" if turn["scenario"] == "impro" else "scripted",
            }
            cells |= {
                n: turn[n] for n in ("session", "dialogue", "valence", "arousal", "dominance")
            }
            records.append(Record(number, turn["turn"], cells, votes := {}))
        elif line.startswith("["):
            raise CorpusError(
                f"{path}, line {number}: expected [START - END], a turn name, an emotion code and "
                f"[V, A, D], not {line[:80]!r}"
            )
        elif vote := _IEMOCAP_VOTE.match(line):
            names = re.findall(r"[a-z]+", vote[1].lower().replace("neutral state", "neutral"))
            for label in map(get_canonical_class, names):
                votes[label] = votes.get(label, 0) + 1 / len(names)
    return iter(records)


def _read_meld(path: Path, files: Sequence[str], config: DataConfig) -> Iterator[Record]:
    split = parse_split(path.stem) or ""
    for number, row in _read_csv(path, config, "Dialogue_ID", "Utterance_ID", "Speaker", "Emotion"):
        dialogue, utterance = map(normalize_name, (row["Dialogue_ID"], row["Utterance_ID"]))
        cells = {"text" if name.lower() == "utterance" else name: c for name, c in row.items()}
        yield Record(number, f"{split}/dia{dialogue}_utt{utterance}", cells | {"split": split})


def _get_meld_key(file: str) -> str:
    """Prefix the name with the split of its directory, because names repeat between splits."""
    directories = os.path.abspath(file).split(os.sep)[-2:-4:-1]
    split = next(filter(None, map(parse_split, directories)), "")
    return f"{split}/{_get_stem(file).removeprefix(_MELD_RECUT_PREFIX)}"


def _read_msp_podcast(path: Path, files: Sequence[str], config: DataConfig) -> Iterator[Record]:
    if path.name.lower() == _MSP_DETAIL_NAME:  # It is read with the consensus labels.
        return
    votes: dict[str, Counter[str]] = {}
    if config.votes:
        if not (detail_path := path.with_name(_MSP_DETAIL_NAME)).is_file():
            raise CorpusError(f"--votes needs {detail_path}, which does not exist")
        for _, row in _read_csv(detail_path, config, "FileName", "EmoDetail"):
            # As in "WORKER00001; Other-Confused; Neutral,Concerned; A:4.0; V:3.0; D:4.0;".
            if primary := re.match(r"[^;]*;\s*([a-z]+)", row["EmoDetail"].lower()):
                label = get_canonical_class(primary[1])
                votes.setdefault(row["FileName"], Counter())[label] += 1
    for number, row in _read_csv(path, config, "FileName", "EmoClass", "SpkrID", "Split_Set"):
        yield Record(number, _get_stem(row["FileName"]), row, votes.get(row["FileName"]))


def _read_esd(path: Path, files: Sequence[str], config: DataConfig) -> Iterator[Record]:
    """Read the names and directories. An utterance's number implies its class and its split."""
    files = [file for file in files if re.fullmatch(_ESD_STEM, _get_stem(file))]
    splits = [clip.split for clip in split_by_directory(list(map(Clip.from_file, files)))]
    records: list[Record] = []
    numbered_splits, has_split_directory = [], any(splits)
    for file in files:
        speaker, number = _get_stem(file).split("_")
        class_index, position = divmod(int(number) - 1, _ESD_CLASS_SIZE)
        directories = [name.lower() for name in PurePath(os.path.abspath(file)).parts[-2:-5:-1]]
        labels = [name for name in directories if name in _ESD_CLASSES]
        labels += [*_ESD_CLASSES[class_index : class_index + 1], ""]
        has_split_directory |= any(map(parse_split, directories))
        is_train = position >= _ESD_DEV_SIZE + _ESD_TEST_SIZE
        numbered_splits.append(
            "train" if is_train else "dev" if position < _ESD_DEV_SIZE else "test"
        )
        cells = {"label": labels[0], "speaker": speaker}
        cells["gender"] = "female" if int(speaker) in _ESD_FEMALE_SPEAKERS else "male"
        cells["language"] = "Mandarin" if int(speaker) <= 10 else "English"
        records.append(Record(len(records) + 1, file, cells))
    # The flat release has the same numbers, and so the same split.
    is_flat = not has_split_directory and {"train", "test"} <= set(numbered_splits)
    for record, split in zip(records, numbered_splits if is_flat else splits, strict=True):
        yield record._replace(cells=record.cells | {"split": split or ""})


LAYOUTS = {
    "fau-aibo": CorpusLayout(
        "FAU Aibo",
        r"/(ohm|mont)_\d\d_\d{3}(_\d\d)?",
        [
            f"{directory}chunk_labels_{class_count}cl_corpus.txt"
            for directory in ("labels/IS2009EmotionChallenge/", "IS2009*/", "labels/", "")
            for class_count in (5, 2)
        ],
        _read_aibo,
        labels_by_code=_AIBO_CLASSES | _AIBO_BINARY_CLASSES,
    ),
    "iemocap": CorpusLayout(
        "IEMOCAP",
        r"/ses0\d[fm]_(impro|script)\w+",
        ["dialog/EmoEvaluation/Ses*.txt"],
        _read_iemocap,
        labels_by_code=_IEMOCAP_CLASSES,
        default_classes=("anger", "happiness", "neutral", "sadness"),
        default_merges={"excitement": "happiness"},
        fold_description="one session left out at a time",
    ),
    "meld": CorpusLayout(
        "MELD",
        rf"/({_MELD_RECUT_PREFIX})?dia\d+_utt\d+",
        ["*_sent_emo.csv"],
        _read_meld,
        _get_meld_key,
        ignored_fields=("start", "end"),  # They are times in the episode.
    ),
    "msp-podcast": CorpusLayout(
        "MSP-Podcast",
        r"/msp-podcast_\w+",
        [
            directory + name
            for directory in ("Labels/", "Labels/Labels/", "")
            for name in ("labels_consensus.csv", "labels_concensus.csv", _MSP_DETAIL_NAME)
        ],
        _read_msp_podcast,
        labels_by_code={code: label for code, label in MSP_CLASSES.items() if label},
    ),
    "esd": CorpusLayout(
        "ESD", rf"/({'|'.join(_ESD_CLASSES)})(/[^/]+)?/{_ESD_STEM}", [], _read_esd, str
    ),
}
