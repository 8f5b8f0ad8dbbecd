"""Writers for an evaluation's metrics (JSON) and predictions (CSV)."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from emocnn import __version__
from emocnn.data.types import Clip
from emocnn.evaluation.results import Evaluation
from emocnn.utils.atomic_io import write_text_atomically
from emocnn.utils.text import escape_cell, escape_path_cell


def write_evaluation_json(evaluation: Evaluation, path: Path) -> None:
    """Write the run metadata and every metric to ``path``."""
    content = {
        "emocnn_version": __version__,
        **asdict(evaluation.run),
        "protocol": evaluation.protocol,
        "features": evaluation.features,
        "targets" if evaluation.has_ratings else "classes": list(evaluation.classes),
        **_serialize_metrics(evaluation),
        "test_sets": _serialize_subsets(evaluation.test_sets),
        "seen_clips": evaluation.seen_clip_count,
        "skipped": list(map(asdict, evaluation.skipped)),
        "notes": evaluation.notes,
    }
    with write_text_atomically(path) as file:
        file.write(json.dumps(content, indent=1) + "\n")


def write_evaluation_predictions(evaluation: Evaluation, path: Path) -> None:
    """Write one CSV row for each clip and each requested system.

    With several seeds, there is a row for each seed, and the baselines are included.
    """
    clips, names, has_seeds = evaluation.clips, evaluation.classes, evaluation.seed_count > 1
    runs = [
        (system.title, seed, outputs)
        for system in (evaluation.systems if has_seeds else evaluation.requested_systems)
        for seed, outputs in zip(system.seeds, system.by_seed, strict=True)
    ]
    has_segments = not all(clip.segment.is_whole for clip in clips)
    segment_fields = ["start", "end", "channel"] if has_segments else []
    if evaluation.has_ratings:
        target_columns = [column for name in names for column in (name, f"predicted_{name}")]
        format_outputs, probability_columns = _format_ratings, []
    else:
        target_columns = ["label", "predicted"]
        format_outputs, probability_columns = _format_classes, [f"p_{name}" for name in names]
    header = ["file", *target_columns, "speaker", "fold", "system", *probability_columns]
    with write_text_atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, header + segment_fields + ["seed"] * has_seeds))
        for title, seed, run_outputs in runs:
            for clip, outputs in zip(clips, run_outputs.tolist(), strict=True):
                targets, probabilities = format_outputs(clip, names, outputs)
                groups = (escape_cell(c or "") for c in (clip.speaker, clip.fold, title))
                segment = (getattr(clip.segment, name) for name in segment_fields)
                row = [escape_path_cell(clip.file), *targets, *groups, *probabilities, *segment]
                writer.writerow(row + [seed] * has_seeds)


def _serialize_metrics(evaluation: Evaluation) -> dict[str, Any]:
    systems = [
        {
            "name": system.name,
            "architecture": system.architecture,
            "baseline": system.is_baseline,
            "speaker_norm": system.speaker_norm,
            "prior": system.prior,
            "seeds": [seed for seed in system.seeds if seed is not None],
            "hyperparameters": system.hyperparameters,
            **asdict(system.scores),
            "deviations": system.deviations,
            f"seed_{evaluation.metric.lower()}s": system.seed_scores,
            "epochs": {fold: len(curve) for fold, curve in system.curves.items()},
            "curves": {fold: list(map(asdict, curve)) for fold, curve in system.curves.items()},
        }
        for system in evaluation.systems
    ]
    return {
        "clips": len(evaluation.clips),
        "excluded_clips": len(evaluation.excluded),
        "excluded": [{"file": clip.name, "reason": reason} for clip, reason in evaluation.excluded],
        "mean_over_corpora": evaluation.by_corpus,
        "systems": systems,
        "raters": evaluation.raters and asdict(evaluation.raters),
        "groups": {name: _serialize_subsets(groups) for name, groups in evaluation.groups.items()},
    }


def _serialize_subsets(subsets: Mapping[str, Evaluation]) -> dict[str, Any]:
    return {name: _serialize_metrics(subset) for name, subset in subsets.items()}


def _format_classes(
    clip: Clip, names: Sequence[str], outputs: list[float]
) -> tuple[list[str], list[str]]:
    labels = clip.label or "", names[outputs.index(max(outputs))]
    return list(map(escape_cell, labels)), [f"{value:.6f}" for value in outputs]


def _format_ratings(
    clip: Clip, names: Sequence[str], outputs: list[float]
) -> tuple[list[str], list[str]]:
    ratings, pairs = clip.ratings or {}, zip(names, outputs, strict=True)
    return [cell for n, value in pairs for cell in (str(ratings.get(n, "")), f"{value:.7g}")], []
