"""Canonical class names and speaker IDs within and across corpora."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from emocnn.callbacks import Observer
from emocnn.config import DataConfig
from emocnn.data.cells import format_cell, get_canonical_id, normalize_name, parse_label
from emocnn.data.corpora import find_matching_corpora
from emocnn.data.types import Clip, get_corpus_names, get_protocols
from emocnn.data.votes import assign_majority_labels
from emocnn.errors import CorpusError, UsageError
from emocnn.utils.text import format_count, format_list, natural_sort_key

_SYNONYM_GROUPS = (
    "anger angry ang",
    "boredom bored bor",
    "disgust disgusted dis",
    "excitement excited exc",
    "fear fearful afraid fea",
    "frustration frustrated fru",
    "happiness happy joy hap",
    "neutral neu",
    "other oth",
    "sadness sad",
    "surprise surprised sur",
)
_SYNONYMS = {name: names[0] for names in map(str.split, _SYNONYM_GROUPS) for name in names[1:]}


def canonicalize_names(clips: Iterable[Clip]) -> list[Clip]:
    """Give labels, speakers and folds with the same canonical ID their first spelling.

    Test clips are visited last, so that they do not influence a model's class names.
    """
    spellings: dict[tuple[str, str], str] = {}

    def get_spelling(field: str, name: str | None) -> str | None:
        return name and spellings.setdefault((field, get_canonical_id(name)), name)

    def rename_clip(clip: Clip) -> Clip:
        label, fold = get_spelling("label", clip.label), get_spelling("fold", clip.fold)
        speaker = get_spelling("speaker", clip.speaker)
        if (label, speaker, fold) == (clip.label, clip.speaker, clip.fold) and not clip.votes:
            return clip
        votes = clip.votes and {get_spelling("label", k) or "": v for k, v in clip.votes.items()}
        return replace(clip.with_segment(speaker=speaker), label=label, fold=fold, votes=votes)

    clips = [clip if clip.split == "test" else rename_clip(clip) for clip in clips]
    return [rename_clip(clip) if clip.split == "test" else clip for clip in clips]


def get_canonical_class(name: str) -> str:
    """Return a name that is equal for synonyms and abbreviations, such as angry and ang."""
    return _SYNONYMS.get(name, get_canonical_id(name))


def match_classes(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Map ``labels`` to equivalent ``classes``, as angry to anger and 01 to 1. Omit the rest."""
    by_id = {get_canonical_class(name): name for name in classes}
    matches = {label: by_id.get(get_canonical_class(label)) for label in labels}
    return {label: label if label in classes else name for label, name in matches.items() if name}


def merge_synonyms(clips: list[Clip]) -> list[Clip]:
    """Merge classes such as angry and anger, unless one split of one corpus has both.

    Test clips take the spelling of the training data, and have no influence on it.
    """
    training = [clip for clip in clips if clip.split != "test"] or clips
    used = {(c.corpus, c.split, name) for c in training for name in c.votes or [c.label or ""]}
    merged = {(corpus, split, _SYNONYMS.get(label, label)) for corpus, split, label in used}
    labels = {label for *_, label in used}
    # Of synonyms, the canonical name is kept, or else the longest: angry rather than ang.
    ranked = sorted(labels, key=lambda label: (label not in _SYNONYMS, len(label), label))
    spellings = {_SYNONYMS.get(label, label): label for label in ranked}
    renames = {label: spellings[_SYNONYMS[label]] for label in labels & _SYNONYMS.keys()}
    renames = {label: name for label, name in renames.items() if label != name}
    if len(merged) < len(used):
        renames = {}
    test_labels = {name for c in clips for name in c.votes or [c.label or ""]} - labels
    renames |= match_classes(test_labels, sorted(labels - renames.keys()))
    return [rename_classes(clip, renames) for clip in clips] if renames else clips


def rename_classes(clip: Clip, renames: Mapping[str, str | None]) -> Clip:
    """Rename the label and the votes of ``clip``, summing merged votes. None removes a class."""
    votes: Counter[str] = Counter()
    for name, vote_count in (clip.votes or {}).items():
        if new_name := renames.get(name, name):
            votes.update({new_name: vote_count})
    label = renames.get(clip.label or "", clip.label)
    return replace(clip, label=label, votes=dict(votes) or None)


def find_classes(name: str, labels: Iterable[str], codes: Mapping[str, str]) -> list[str]:
    """Return the ``labels`` that ``name`` denotes: itself, or else its synonyms or code's class."""
    labels, name = list(labels), normalize_name(name) or ""
    if exact := [label for label in labels if get_canonical_id(label) == get_canonical_id(name)]:
        return exact
    return list(match_classes(labels, [codes.get(name, name)]))


def resolve_classes(names: Iterable[str], clips: Sequence[Clip]) -> dict[str, list[str]]:
    """Map each of an option's class ``names`` to the classes of ``clips`` that it denotes.

    Raises:
        UsageError: A name denotes no class.
    """
    labels, codes = _list_classes(clips), _get_class_codes(clips)
    classes = {name: find_classes(name, labels, codes) for name in names}
    if missing := sorted(normalize_name(n) or repr(n) for n in classes if not classes[n]):
        available = f"the labels are {format_list(labels, 12)}" if labels else "none has a label"
        raise UsageError(f"no clip is labelled {format_list(missing)}; {available}")
    return classes


def _list_classes(clips: Sequence[Clip]) -> list[str]:
    return sorted({name for clip in clips for name in (clip.label, *(clip.votes or ())) if name})


def _get_class_codes(clips: Sequence[Clip]) -> dict[str, str]:
    return {code: label for p in get_protocols(clips) for code, label in p.labels_by_code.items()}


def map_labels(clips: list[Clip], config: DataConfig, observer: Observer) -> list[Clip]:
    """Apply all pairs of ``config.map_label`` at once. An empty target removes the label.

    Merged classes pool their votes, and the label is then the new majority class.

    Raises:
        UsageError: A source class does not exist, or is mapped to two targets.
    """
    if not (mapping := config.map_label):
        return clips
    if not isinstance(mapping, Mapping):
        raise UsageError(f"map_label takes a dict such as {{'exc': 'hap'}}, not {mapping!r:.60}")
    if config.targets:
        raise UsageError("--map-label renames classes, so it cannot be combined with --target")
    renames = _resolve_renames({format_cell(k): format_cell(v) for k, v in mapping.items()}, clips)
    counts = Counter(clip.label for clip in clips)
    changes = (
        f"{old} to {new or 'no label'} ({format_count(counts[old], 'clip')})"
        for old, new in renames.items()
        if old != new
    )
    observer.note(f"Mapped labels: {', '.join(changes) or 'none changed'}")
    renamed = [rename_classes(clip, renames) for clip in clips]
    for index, (original, clip) in enumerate(zip(clips, renamed, strict=True)):
        if not clip.label:
            renamed[index] = replace(clip, votes=None)
        elif len(clip.votes or ()) < len(original.votes or ()):
            renamed[index] = replace(clip, label=None)
    return assign_majority_labels(renamed)


def get_vote_classes(config: DataConfig) -> list[str]:
    """Return the classes of ``config.votes`` after ``config.map_label``."""
    names = [normalize_name(name) or "" for name in config.votes]
    renames = {
        label: parse_label(format_cell(target))
        for source, target in config.map_label.items()
        for label in find_classes(format_cell(source), names, {})
    }
    return [new_name for name in names if (new_name := renames.get(name, name))]


def _resolve_renames(mapping: Mapping[str, str], clips: Sequence[Clip]) -> dict[str, str | None]:
    """Return ``mapping`` in the spellings of ``clips``, so that exc=hap merges into happiness."""
    sources = resolve_classes(mapping, clips)
    labels, codes = _list_classes(clips), _get_class_codes(clips)
    renames: dict[str, str | None] = {}
    targets: list[str] = []
    for name, target_name in mapping.items():
        if target := parse_label(target_name):
            # A synonym of the source itself, as in ang=anger, is a request for that spelling.
            others = [label for label in labels if label not in sources[name] or label == target]
            target = next(iter(find_classes(target, [*targets, *others], codes)), target)
            targets.append(target)
        for label in sources[name]:
            if renames.setdefault(label, target) != target:
                raise UsageError(
                    f"--map-label maps {label} to both {renames[label] or 'no label'} and "
                    f"{target or 'no label'}; give each class once"
                )
    return renames


def disambiguate_speakers(
    clips: Sequence[Clip], config: DataConfig, observer: Observer, *, is_strict: bool = True
) -> list[Clip]:
    """Prefix speaker IDs with their corpus name where corpora use one ID for different people.

    Args:
        is_strict: Raise ``CorpusError`` if neither ``config.shared_ids`` nor the file names decide.
            Otherwise treat a shared ID as one speaker, which cannot cause leakage.
    """
    clips = canonicalize_names(clips)
    has_single_source = config.manifest_path is not None or config.speakers is not None
    if config.shared_ids == "same" or (has_single_source and config.shared_ids is None):
        return clips
    corpora: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        corpora[clip.corpus].append(clip)
    ids = {name: {c.speaker for c in members if c.speaker} for name, members in corpora.items()}
    pairs = [(left, right) for left, right in combinations(corpora, 2) if ids[left] & ids[right]]
    colliding = [name for name in corpora if any(name in pair for pair in pairs)]
    if not colliding:
        return clips
    if config.shared_ids is None:
        titles = {name: find_matching_corpora(corpora[name]) for name in colliding}
        for left, right in pairs:
            if titles[left] and titles[right] and titles[left].isdisjoint(titles[right]):
                continue
            shared = format_list(sorted(ids[left] & ids[right], key=natural_sort_key))
            cause = f"{left or 'the files'} and {right or 'the files'} share the speaker IDs"
            if is_strict:
                raise CorpusError(
                    f"{cause} {shared}; specify whether they are the same people with "
                    "--shared-ids same or --shared-ids different"
                )
            observer.note(
                f"{cause} {shared}, assumed to be the same people; else add --shared-ids different"
            )
            return clips
    names = get_corpus_names(clips)
    observer.note(
        f"{format_list(names[name] for name in colliding)} are different corpora, so equal "
        "speaker IDs denote different people"
    )
    return [
        clip.with_segment(speaker=f"{names[clip.corpus]}/{clip.speaker}")
        if clip.speaker and clip.corpus in colliding
        else clip
        for clip in clips
    ]
