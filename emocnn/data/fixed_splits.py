"""Fixed train/dev/test splits, read from the names of inputs, directories or pattern fields."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePath

from emocnn.data.cells import match_split_name
from emocnn.data.types import Clip, SplitName, get_input_stem

_SPLIT_WORDS = {
    "train": "train|training|trainval|traindev",
    "dev": "dev|devel|development|val|valid|validation",
    "test": "test|testing|eval|evaluation|holdout",
}
_SPLIT_WORD = re.compile(
    "(?<![a-z])(?:{})(?:set|data)?(?![a-z])".format(
        "|".join(f"(?P<{split}>{words})" for split, words in _SPLIT_WORDS.items())
    )
)
_PLAIN_TEST_NAME = re.compile(r"(?:test(?:ing)?|te|tst)(?:[\W_]*set)?[\W_]*(\d*)")
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+.*")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=4096)
def parse_split(name: str) -> SplitName | None:
    """Return the split that ``name`` is or contains as a word, as in ``dev_sent_emo``."""
    if split := match_split_name(name):
        return split
    splits = {match.lastgroup for match in _SPLIT_WORD.finditer(_normalize_name(name))}
    if "test" in splits:
        return None if "train" in splits else "test"
    return "train" if "train" in splits else "dev" if splits else None


def resolve_splits(names: Iterable[str]) -> dict[str, SplitName | None]:
    """Parse ``names`` together: beside ``test`` and without ``dev``, ``evaluation`` is dev."""
    splits = {name: parse_split(name) for name in names}
    eval_names = {name for name in splits if splits[name] == "test" and "eval" in name.lower()}
    other_splits = {split for name, split in splits.items() if name not in eval_names}
    if "test" in other_splits and "dev" not in other_splits:
        return splits | dict.fromkeys(eval_names, "dev")
    return splits


def name_test_sets(clips: Sequence[Clip], split_names: Sequence[str | None]) -> list[Clip]:
    """Set each test clip's ``fold`` to its test set, if ``split_names`` has several test sets."""
    test_sets = [
        _normalize_test_set(name) if name and clip.split == "test" else None
        for clip, name in zip(clips, split_names, strict=True)
    ]
    if len(set(test_sets) - {None}) < 2:
        return list(clips)
    return [
        replace(clip, fold=test_set) if test_set and not get_test_set(clip) else clip
        for clip, test_set in zip(clips, test_sets, strict=True)
    ]


def get_test_set(clip: Clip) -> str | None:
    """Return the name that ``name_test_sets`` gave the clip's test set."""
    is_named = clip.split == "test" and clip.fold and parse_split(clip.fold) == "test"
    return clip.fold if is_named else None


def assign_splits(clips: Sequence[Clip], split_names: Sequence[str | None]) -> list[Clip]:
    """Set each clip's split from ``split_names``. Only test overrides an existing split."""
    splits = resolve_splits(filter(None, split_names))

    def assign_split(clip: Clip, name: str | None) -> Clip:
        split = splits.get(name or "")
        return replace(clip, split=split) if split == "test" or not clip.split else clip

    return name_test_sets(list(map(assign_split, clips, split_names, strict=True)), split_names)


def split_by_directory(clips: Sequence[Clip]) -> list[Clip]:
    """Assign splits from train, dev and test directories below the clips' common directory.

    Clips outside those get no split if there is a train directory, and train otherwise.
    """
    directories = get_relative_directories(clips)
    names = {parts: _find_split_directory(parts) for parts in set(directories)}
    if not is_fixed_split(names.values()):
        return list(clips)
    default = None if "train" in map(parse_split, filter(None, names.values())) else "train"
    return assign_splits(clips, [names[parts] or default for parts in directories])


def split_by_input(
    clips: Sequence[Clip], inputs: Sequence[Path], *, merge_corpora: bool
) -> list[Clip]:
    """Assign splits from input names such as ``train.csv``, or else from the clips' directories.

    Args:
        inputs: The directories, manifests and feature files that ``clip.corpus`` refers to.
        merge_corpora: Merge inputs whose paths differ only in the split name into one corpus.
    """
    paths = _find_split_paths(inputs)
    names = {corpus: _get_stem(path) for corpus, path in paths.items()}
    if is_fixed_split(names.get(str(path)) for path in inputs):
        # In a train input that has its own split column, an empty cell must stay empty.
        for corpus in {clip.corpus for clip in clips if clip.split} & names.keys():
            if parse_split(names[corpus]) == "train":
                del names[corpus]
        clips = assign_splits(clips, [names.get(clip.corpus) for clip in clips])
        if merge_corpora:
            corpora = {corpus: _get_corpus_name(path) for corpus, path in paths.items()}
            clips = [replace(clip, corpus=corpora.get(clip.corpus, clip.corpus)) for clip in clips]
    return _split_remaining_corpora(clips)


def get_relative_directories(clips: Sequence[Clip]) -> list[tuple[str, ...]]:
    """Return the components of each clip's directory below the common one, ignoring drives."""
    parents = [os.path.dirname(os.path.abspath(clip.file)) for clip in clips]
    parts = {parent: PurePath(parent).parts[1:] for parent in set(parents)}
    levels = zip(*parts.values(), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [parts[parent][depth:] for parent in parents]


def _split_remaining_corpora(clips: Sequence[Clip]) -> list[Clip]:
    corpora: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        corpora[clip.corpus].append(clip)
    for corpus, members in corpora.items():
        if not any(clip.split or clip.fold for clip in members):
            corpora[corpus] = split_by_directory(members)
    iterators = {corpus: iter(members) for corpus, members in corpora.items()}
    return [next(iterators[clip.corpus]) for clip in clips]


def is_fixed_split(names: Iterable[str | None]) -> bool:
    """Return whether ``names`` has train and another split, or a plain test and anything else.

    Without a train split, ``dev`` may be a speaker and ``listening_test`` a corpus.
    """
    splits = {name: parse_split(name) if name else None for name in names}
    if None in splits.values():  # Then tr and te may be Turkish and Telugu.
        splits = {name: split if len(name or "") > 2 else None for name, split in splits.items()}
    distinct_splits = set(splits.values())
    if "train" in distinct_splits:
        return not distinct_splits.isdisjoint({"dev", "test"})
    split_names = (name.lower() for name in splits if name and splits[name])
    return len(distinct_splits) > 1 and any(map(_PLAIN_TEST_NAME.fullmatch, split_names))


def _find_split_directory(parts: Sequence[str]) -> str | None:
    """Prefer a plain split name to a word in a name, then test, then the outermost."""
    return min(
        filter(parse_split, parts),
        key=lambda name: (not match_split_name(name), parse_split(name) != "test"),
        default=None,
    )


def _find_split_paths(inputs: Sequence[Path]) -> dict[str, Path]:
    """Map each input to the path that names its split: itself, or its parent in train/x.csv."""
    absolute_paths = {str(path): Path(os.path.abspath(path)) for path in inputs}
    split_paths = {}
    for corpus, path in absolute_paths.items():
        is_parent_shared = all(p.is_relative_to(path.parent) for p in absolute_paths.values())
        if parse_split(_get_stem(path)):
            split_paths[corpus] = path
        elif not is_parent_shared and parse_split(path.parent.name):
            split_paths[corpus] = path.parent
    return split_paths


def _get_stem(path: Path) -> str:
    return _SHARD_SUFFIX.sub("", get_input_stem(path))


def _get_corpus_name(path: Path) -> str:
    """Return ``data/meld`` for ``data/meld_train.csv``, and ``data`` for ``data/test1.csv``."""
    stem = _get_stem(path)
    remainder = "" if match_split_name(stem) else _SPLIT_WORD.sub("\0", _normalize_name(stem))
    return str(path.parent / re.sub(r"[\W_]*\0\d*[\W_]*", "_", remainder).strip("_"))


def _normalize_name(name: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub("_", name).lower()


def _normalize_test_set(name: str) -> str:
    match = _PLAIN_TEST_NAME.fullmatch(name := name.strip().lower())
    return f"test{match[1]}" if match else name
