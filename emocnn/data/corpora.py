"""Labels and speakers from file names: known corpora, class directories and user patterns."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from emocnn.data.cells import match_split_name, normalize_name
from emocnn.data.fixed_splits import get_relative_directories, is_fixed_split, parse_split
from emocnn.data.types import Clip, get_protocols
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.text import format_list

_CAPTURED_FIELDS = ("label", "speaker", "fold", "split")
_PLACEHOLDER = re.compile(r"\{(\w*)(?::(\d{1,3}))?\}|(\*)")


@dataclass(frozen=True)
class NamingScheme:
    """The file names of a known corpus.

    Attributes:
        stem_pattern: A regular expression with the groups ``emotion`` and ``speaker``.
        typical_prefix: Matches the corpus's actual names, where ``stem_pattern`` fits another too.
        speaker_typos: Corrects the speaker IDs that the corpus misspells.
    """

    title: str
    stem_pattern: str
    labels_by_code: Mapping[str, str]
    typical_prefix: str = ""
    speaker_typos: Mapping[str, str] = field(default_factory=dict)

    def parse_file_name(self, file: str) -> tuple[str, str | None] | None:
        """Return the label and the speaker, or None if ``file`` does not match."""
        stem = os.path.splitext(os.path.basename(file))[0]
        match = re.fullmatch(self.stem_pattern, stem, re.IGNORECASE)
        if not match or not (label := self.labels_by_code.get(match["emotion"].lower())):
            return None
        # In SAVEE's original release, the directory names the speaker.
        speaker = match["speaker"] or PurePath(os.path.abspath(file)).parent.name
        return label, normalize_name(self.speaker_typos.get(speaker.lower(), speaker))

    def label_clip(self, clip: Clip) -> Clip:
        """Set the label and speaker of ``clip``, or clear its label if its name does not match."""
        if parsed := self.parse_file_name(clip.file):
            return replace(clip.with_segment(speaker=parsed[1]), label=parsed[0], votes=None)
        return replace(clip, label=None, votes=None) if clip.label else clip

    def is_match(self, file: str) -> bool:
        parsed = self.parse_file_name(file)
        # Names such as a01.wav are common, so SAVEE also requires one of its speakers.
        return parsed is not None and (self.title != "SAVEE" or parsed[1] in _SAVEE_SPEAKERS)


def zip_words(keys: str, values: str) -> dict[str, str]:
    return dict(zip(keys.split(), values.split(), strict=True))


_SCHEMES = {
    "emodb": NamingScheme(
        "EmoDB",
        r"(?P<speaker>\d\d)[ab]\d\d(?P<emotion>[a-z])[a-f]",
        zip_words("w l e a f t n", "anger boredom disgust fear happiness sadness neutral"),
    ),
    "crema-d": NamingScheme(
        "CREMA-D",
        r"(?P<speaker>1\d{3})_[a-z]{3}_(?P<emotion>[a-z]{3})_[a-z]{1,2}",
        zip_words("ang dis fea hap neu sad", "anger disgust fear happiness neutral sadness"),
    ),
    "ravdess": NamingScheme(
        "RAVDESS",
        r"0[1-3]-0[12]-(?P<emotion>0\d)-0[12]-0[12]-0[12]-(?P<speaker>[01]\d|2[0-4])",
        zip_words(
            "01 02 03 04 05 06 07 08", "neutral calm happiness sadness anger fear disgust surprise"
        ),
    ),
    "banglaser": NamingScheme(
        "BanglaSER",
        r"0\d-0\d-(?P<emotion>0\d)-0\d-0\d-0\d-(?P<speaker>\d\d)",
        zip_words("01 02 03 04 05", "happiness sadness anger surprise neutral"),
        typical_prefix=r"0\d-01-(0[125]-01|0[34]-02)",
    ),
    "tess": NamingScheme(
        "TESS",
        r"(?P<speaker>[oy]af?)_[a-z]+_(?P<emotion>[a-z]+)",
        zip_words(
            "angry disgust fear happy neutral ps sad",
            "anger disgust fear happiness neutral surprise sadness",
        ),
        speaker_typos={"oa": "oaf", "ya": "yaf"},
    ),
    "savee": NamingScheme(
        "SAVEE",
        r"(?:(?P<speaker>dc|je|jk|kl)_)?(?P<emotion>[a-z]{1,2})\d\d",
        zip_words("a d f h n sa su", "anger disgust fear happiness neutral sadness surprise"),
    ),
}
_MSP_HEADERS = {"spkrid", "splitset", "emoact"}
MSP_CLASSES = zip_words(
    "a c d f h n o s u", "anger contempt disgust fear happiness neutral other sadness surprise"
) | {"x": None}  # The raters did not agree.
_SAVEE_SPEAKERS = {"dc", "je", "jk", "kl"}
_EMOTION_STEM = re.compile("ang|bor|calm|disg|fear|happ|joy|neutr|sad|surpr")
# Directory names that describe how a corpus is stored, or who or what was recorded.
_STRUCTURAL_NAME = re.compile(
    r"(.*[\W_])?(actor|speaker|spk|subject|participant|ses(sion)?|dia(log(ue)?)?|fold|part|batch"
    r"|dis[ck]|cd|vol(ume)?|shard|chunk|day|take|mic|channel)s?[\W_]*\d.*"
    r"|(audio|video|wav|flac|mp[34]|ogg|clip|recording|data|raw|original|processed|mono|stereo)s?"
    r"([\W_]*(wav|mp3|flash|files|\d+k?))?"
)
_NUMBERED_CLASS = re.compile(
    r"[+-]?\d\d?(\.\d+)?|(class|label|emo(tion)?|cat(egory)?|level|c)[\W_]*\d+"
)


def normalize_corpus_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def get_naming_scheme(name: str, other_names: Iterable[str] = ()) -> NamingScheme:
    """Return the scheme of the corpus ``name``. An error also offers ``other_names``."""
    for key, scheme in _SCHEMES.items():
        if normalize_corpus_name(key) == normalize_corpus_name(name):
            return scheme
    raise UsageError(f"unknown corpus {name!r}; choose from {', '.join([*_SCHEMES, *other_names])}")


def find_matching_corpora(clips: Sequence[Clip]) -> set[str]:
    """Return the titles of the known corpora that all ``clips`` are from, or are named like."""
    titles = {s.title for s in _SCHEMES.values() if all(s.is_match(clip.file) for clip in clips)}
    return titles | {protocol.title for protocol in get_protocols(clips)}


def decode_msp_podcast_column(header: Sequence[str], index: int, values: list[Any]) -> list[Any]:
    """Translate MSP-Podcast's class codes and unknown speaker, given the normalized ``header``."""
    is_msp = not _MSP_HEADERS.isdisjoint(header)
    if header[index] == "emoclass" and (is_msp or set(values) <= {None, *MSP_CLASSES}):
        return [MSP_CLASSES.get(value, value) for value in values]
    if header[index] == "spkrid":
        return [None if value == "unknown" else value for value in values]
    return values


def infer_labels(clips: Sequence[Clip]) -> tuple[list[Clip], str | None]:
    """Label ``clips`` by the known corpus that most of them match, or else by directory.

    Returns:
        The clips, and a description of the labels' source, which is None if none was found.

    Raises:
        CorpusError: The file names match several corpora.
    """
    matches = {name: {c.file for c in clips if s.is_match(c.file)} for name, s in _SCHEMES.items()}
    matched = set().union(*matches.values())
    classes = _find_class_directories(clips)
    if 2 * sum(clip.file in matched for clip in clips) <= len(clips):
        return _label_by_directory(clips, classes)
    if best := next((name for name, files in matches.items() if files == matched), None):
        scheme = _SCHEMES[best]
        labeled = list(map(scheme.label_clip, clips))
        ambiguous = set().union(*(files for name, files in matches.items() if name != best))
        has_emotion_names = classes and all(map(_EMOTION_STEM.search, filter(None, classes)))
        if _is_single_corpus(scheme, matched, ambiguous, by_directory=not has_emotion_names):
            return labeled, f"{scheme.title}'s file names"
        if has_emotion_names:  # The matching schemes agree on the speakers.
            return _label_by_directory(labeled, classes)
    titles = " and ".join(_SCHEMES[name].title for name, files in matches.items() if files)
    raise CorpusError(
        f"the file names match {titles}, which have different emotion codes; "
        "specify --corpus NAME, --pattern or --labels MANIFEST"
    )


def _is_single_corpus(
    scheme: NamingScheme, files: set[str], ambiguous: set[str], *, by_directory: bool
) -> bool:
    """Return whether the ``ambiguous`` files are typical of ``scheme``, beside its others."""

    def get_group(file: str) -> str:
        parent, name = os.path.split(os.path.dirname(os.path.abspath(file)))
        return os.path.join(parent, re.sub(r"\d+", "0", name)) if by_directory else ""

    confirmed = set(map(get_group, files - ambiguous))
    return all(
        get_group(file) in confirmed and re.match(scheme.typical_prefix, os.path.basename(file))
        for file in ambiguous
    )


def _label_by_directory(
    clips: Sequence[Clip], classes: Sequence[str | None] | None
) -> tuple[list[Clip], str | None]:
    if not classes:
        return list(clips), None
    labeled = [replace(clip, label=name) for clip, name in zip(clips, classes, strict=True)]
    return labeled, "directory names"


def _find_class_directories(clips: Sequence[Clip]) -> list[str | None] | None:
    """Return each clip's class directory, or None unless exactly one level holds the classes."""
    paths = get_relative_directories(clips)
    levels = []
    for depth in range(max(map(len, paths))):
        level = {path: normalize_name(path[depth]) for path in set(paths) if depth < len(path)}
        names = set(filter(None, level.values()))
        emotions = set(filter(_EMOTION_STEM.match, names))
        structural = _find_structural_names(names - emotions)
        has_emotions = 2 * len(emotions) >= len(names)
        if len(names - structural) > 1 and (has_emotions or not structural):
            classes = {path: name for path, name in level.items() if name not in structural}
            levels.append((classes, has_emotions))
    selected = [classes for classes, has_emotions in levels if has_emotions or len(levels) == 1]
    return [selected[0].get(path) for path in paths] if len(selected) == 1 else None


def _find_structural_names(names: set[str]) -> set[str]:
    """Return the splits, sessions and storage formats, and IDs that differ only in their digits."""
    stems = {name: re.sub(r"\d+", "0", name) for name in names}
    stem_counts, has_splits = Counter(stems.values()), is_fixed_split(names)
    return {
        name
        for name, stem in stems.items()
        if (parse_split(name) if has_splits else match_split_name(name))
        or _STRUCTURAL_NAME.fullmatch(name)
        or (stem_counts[stem] > 1 and not _NUMBERED_CLASS.fullmatch(name))
    }


class FilenamePattern:
    """A template such as ``{speaker}_{text}_{label}`` for the end of a path, without its suffix.

    ``label``, ``speaker``, ``fold`` and ``split`` are captured. Any other field, or ``*``, is a
    wildcard. ``{speaker:2}`` matches exactly two characters, and ``/`` matches a path separator.
    """

    def __init__(self, template: str) -> None:
        self.template = template
        template = template.replace("\\", "/")
        tokens = _PLACEHOLDER.split(template)
        literals, widths = tokens[::4], tokens[2::4]
        names = ["label" if n == "emotion" else n for n in map(normalize_name, tokens[1::4])]
        captured = [name for name in names if name in _CAPTURED_FIELDS]
        if not 0 < len(captured) == len(set(captured)) or re.search("[{}]", "".join(literals)):
            raise UsageError(
                f"the pattern {template!r} needs {{label}} or {{speaker}}, once each, "
                "as in '{speaker}_{text}_{label}'"
            )
        if not all(map(any, zip(literals[1:], widths, widths[1:], strict=False))):
            raise UsageError(
                f"two fields are adjacent in the pattern {template!r}; "
                "give one a width, as in {speaker:2}"
            )
        self._clip_fields = {*captured, *["votes"] * ("label" in captured)} - {"split"}
        self._depth = template.count("/") + 1
        self._regexes = [_compile_pattern(literals, names, widths, suffix) for suffix in ("", "?")]

    def label_clip(self, clip: Clip) -> Clip:
        """Set the captured fields of ``clip``. They become None if its name does not match."""
        groups = self._match_fields(clip)
        fields: dict[str, Any] = {n: normalize_name(groups.get(n)) for n in self._clip_fields}
        return replace(clip.with_segment(speaker=fields.pop("speaker", clip.speaker)), **fields)

    def parse_split_name(self, clip: Clip) -> str | None:
        """Return the text that ``{split}`` matches, if the pattern has that field and matches."""
        name = self._match_fields(clip).get("split")
        if name and not parse_split(name):
            raise CorpusError(
                f"{clip.file}: {{split}} matches {name!r}, which is not train, dev or test; "
                "move the file, or use * in --pattern to ignore that field"
            )
        return name

    def _match_fields(self, clip: Clip) -> dict[str, str]:
        subpath = "/".join(PurePath(os.path.abspath(clip.file)).parts[-self._depth :])
        for name in (os.path.splitext(subpath)[0], subpath):
            greedy, lazy = (regex.fullmatch(name) for regex in self._regexes)
            if greedy and lazy:
                if greedy.groupdict() != lazy.groupdict():
                    raise CorpusError(
                        f"{clip.file} matches the pattern {self.template!r} in more than one way "
                        f"({format_list(greedy.groups())}, or {format_list(lazy.groups())}); "
                        "use a manifest"
                    )
                return greedy.groupdict()
        return {}


def _compile_pattern(
    literals: Sequence[str], names: Sequence[str | None], widths: Sequence[str | None], suffix: str
) -> re.Pattern[str]:
    """Interleave ``literals`` with fields. ``suffix`` is "?" for lazy quantifiers, else empty."""
    expression = re.escape(literals[0])
    for index, (name, width) in enumerate(zip(names, widths, strict=True)):
        quantifier = f"{{{width}}}" if width else f"+{suffix}"
        if name in _CAPTURED_FIELDS:
            # A captured field cannot contain the separators on either side of it.
            neighbors = literals[index][-1:] + literals[index + 1][:1]
            separators = re.escape("".join(char for char in neighbors if not char.isalnum()))
            expression += f"(?P<{name}>[^/{separators}]{quantifier})"
        else:
            expression += f"[^/]{quantifier if name or width else '*' + suffix}"
        expression += re.escape(literals[index + 1])
    return re.compile(expression, re.IGNORECASE)
