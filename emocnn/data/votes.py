"""Rater votes: majority labels, pooling of duplicate rows, and detection of vote columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np

from emocnn.data.cells import normalize_name, parse_vote_count
from emocnn.data.columns import METADATA_PREFIX, TableConfig, normalize_header
from emocnn.data.tables import CellError, Table
from emocnn.data.types import SPLITS, Clip, ClipKey, get_clip_key
from emocnn.errors import CorpusError

_RATER_HINT = ", or if each row is one rater's, name the rater column with --column rater=NAME"
_NUMBER = re.compile(r"[\d.,]+")
_EMOTION_NAME = re.compile(
    r"anger|angry|bored(om)?|calm|contempt|disgust(ed)?|excite(d|ment)|fear(ful)?|afraid"
    r"|frustrat(ed|ion)|happy|happiness|joy|neutral|other|sad(ness)?|surprised?"
    r"|ang|dis|exc|fea|fru|hap|neu|sur"
)


def assign_majority_labels(clips: Sequence[Clip]) -> list[Clip]:
    """Label each clip that has votes and no label with its majority class.

    A tie goes to the class with the fewest votes in the train split of the clip's corpus, then to
    the first in alphabetical order, so that ties do not favor a model biased to frequent classes.
    """
    by_corpus = defaultdict(list)
    for clip in clips:
        if clip.votes:
            by_corpus[clip.corpus].append(clip)
    totals = {corpus: _sum_training_votes(members) for corpus, members in by_corpus.items()}

    def assign_label(clip: Clip) -> Clip:
        if not (votes := clip.votes) or clip.label is not None:
            return clip
        total = totals[clip.corpus]
        return replace(clip, label=min(votes, key=lambda name: (-votes[name], total[name], name)))

    return list(map(assign_label, clips))


def resolve_ties(clips: Sequence[Clip]) -> list[Clip]:
    """Relabel the clips with tied votes, using only the votes and splits of ``clips``."""

    def is_tied(votes: Mapping[str, float] | None) -> bool:
        return bool(votes and list(votes.values()).count(max(votes.values())) > 1)

    cleared = [replace(clip, label=None) if is_tied(clip.votes) else clip for clip in clips]
    return assign_majority_labels(cleared)


def _sum_training_votes(clips: Sequence[Clip]) -> Counter[str]:
    """Sum the train split's votes. Dev and then test clips count only if nothing else exists."""
    first_split = min((clip.split or "train" for clip in clips), key=SPLITS.index)
    totals: Counter[str] = Counter()
    for clip in clips:
        if (clip.split or "train") == first_split:
            totals.update(clip.votes)
    return totals


def merge_duplicate_rows(
    clips: Sequence[Clip], raters: Sequence[str | None] | None = None
) -> list[Clip]:
    """Merge the clips that have the same file, times and channel.

    Args:
        raters: Each row's rater, if ``clips`` are the rows of one manifest. If there are raters or
            votes, targets are pooled; otherwise conflicting targets raise ``CorpusError``.
    """
    groups: dict[ClipKey, list[Clip]] = defaultdict(list)
    for clip in clips:
        groups[get_clip_key(clip)].append(clip)
    if len(groups) == len(clips):
        return list(clips)
    is_pooled = raters is not None and (any(raters) or any(clip.votes for clip in clips))
    fields = ("speaker", "fold", "split", *(() if is_pooled else ("label", "ratings", "votes")))
    for (first, *others), field in product(groups.values(), fields):
        expected = getattr(first, field)
        if conflicts := [value for row in others if (value := getattr(row, field)) != expected]:
            hint = _RATER_HINT if field in ("label", "ratings") else ""
            raise CorpusError(
                f"{first.name} is listed twice with conflicting {field.removesuffix('s')}s, "
                f"{expected} and {conflicts[0]}; keep one of the rows{hint}"
            )
    if not is_pooled:
        return [rows[0] for rows in groups.values()]
    return assign_majority_labels([_pool_targets(rows) for rows in groups.values()])


def _pool_targets(rows: Sequence[Clip]) -> Clip:
    """Sum the votes of ``rows``, counting a label as one vote, and average their ratings."""
    votes: Counter[str] = Counter()
    ratings = defaultdict(list)
    for row in rows:
        votes.update(row.votes or ({row.label: 1.0} if row.label else {}))
        for name, value in (row.ratings or {}).items():
            ratings[name].append(value)
    means = {name: fmean(values) for name, values in ratings.items()}
    # A cell that differs between the rows describes a rater, not the clip.
    metadata = {
        name: cell if all(row.metadata.get(name) == cell for row in rows) else ""
        for name, cell in rows[0].metadata.items()
    }
    pooled = replace(rows[0], label=None, votes=dict(votes) or None, ratings=means or None)
    return replace(pooled, metadata=metadata)


def add_omitted_vote_columns(table: Table, config: TableConfig) -> Table:
    """Add the numeric columns named after an emotion, which may hold a clip's majority class.

    Raises:
        CorpusError: A column with another name is adjacent to the vote columns, resembles them,
            and would change a clip's majority class.
    """
    columns = table.columns
    if not (config.votes and columns.votes and table.rows):
        return table
    used = {*columns.fields.values(), *columns.votes.values()}
    unused = {
        index: normalize_name(name.removeprefix(METADATA_PREFIX)) or ""
        for index, name in enumerate(columns.header)
        if index not in used and normalize_header(name) and not config.is_ignored(name)
    }
    votes = {
        name: index
        for index, name in unused.items()
        if _EMOTION_NAME.fullmatch(name) and any(map(_NUMBER.fullmatch, table.get_cells(index)))
    } | columns.votes
    vote_indices = set(votes.values())
    counts = {}
    for index in {*unused, *vote_indices}:
        column = table.parse_column(index, parse_vote_count)
        if not any(isinstance(value, CellError) for value in column):
            counts[index] = np.array(column)
    if known := [counts.pop(index) for index in vote_indices if index in counts]:
        for index in _find_adjacent_columns(counts, vote_indices, np.array(known)):
            if (counts[index] > np.max(known, axis=0)).any():
                name = columns.header[index].strip()
                raise CorpusError(
                    f"{table.path}: the column {name} may hold votes for a class that --votes "
                    "omits. If so, add it to --votes and select classes with --classes; if not, "
                    f"ignore it with --column {name}="
                )
    return replace(table, columns=replace(columns, votes=columns.votes | votes))


def _find_adjacent_columns(
    candidates: dict[int, np.ndarray], vote_indices: set[int], votes: np.ndarray
) -> list[int]:
    """Return the ``candidates`` that extend the block of ``votes``, shaped (classes, rows)."""
    totals = votes.sum(axis=0)

    def is_plausible(column: np.ndarray) -> bool:
        has_same_type = (votes % 1).any() or not (column % 1).any()
        is_total = (column >= totals).all()  # Such as the number of raters, or an age.
        return bool(has_same_type and not is_total and column.max() <= 2 * totals.max())

    plausible = {index for index, column in candidates.items() if is_plausible(column)}
    block = set(vote_indices)
    while added := {index + step for index in block for step in (-1, 1)} & plausible - block:
        block |= added
    return sorted(block - vote_indices)
