"""Detection of overlap between evaluation clips and a pretrained model's training data."""

from collections.abc import Mapping, Sequence

import numpy as np

from emocnn.callbacks import Observer
from emocnn.checkpoint.format import Checkpoint
from emocnn.config import RuntimeConfig
from emocnn.data.cells import get_canonical_id
from emocnn.data.types import Clip
from emocnn.errors import CorpusError
from emocnn.features.base import FeatureSet
from emocnn.features.registry import open_feature_set
from emocnn.utils.tensors import Mask
from emocnn.utils.text import format_count, format_list, natural_sort_key


def open_hashed_feature_set(checkpoint: Checkpoint) -> FeatureSet | None:
    """Return the feature set whose rows must be hashed to recognize the training clips, if any.

    A model that was trained on openSMILE rows without their audio stores only hashes of those
    rows, which are exactly reproducible from the audio.
    """
    has_audio_signatures = (checkpoint.training_hashes < 0).any()
    if checkpoint.encoder_digest or has_audio_signatures:
        return None
    feature_set = open_feature_set(checkpoint.feature_set_name, RuntimeConfig("cpu"))
    return feature_set if checkpoint.chunker == feature_set.file_chunker else None


def report_training_overlap(masks_by_model: Mapping[str, Mask], observer: Observer) -> Mask:
    """Log how many clips any model was trained on, and return the union of the masks.

    Raises:
        CorpusError: Every clip is a training clip of some model.
    """
    is_seen: Mask = np.logical_or.reduce(list(masks_by_model.values()))
    seen_count = int(is_seen.sum())
    names = " or ".join(name for name, mask in masks_by_model.items() if mask.any())
    summary = f"{names} was trained on {seen_count:,} of these {format_count(len(is_seen), 'clip')}"
    if is_seen.all():
        raise CorpusError(
            f"{summary}, so none is left to evaluate; pass other clips, or cross-validate a new "
            "model with --arch"
        )
    if seen_count:
        observer.note(f"Excluding {format_count(seen_count, 'clip')}: {summary}")
    return is_seen


def report_speaker_overlap(
    model_name: str, checkpoint: Checkpoint, clips: Sequence[Clip], observer: Observer
) -> str:
    """Warn of speaker IDs that the model was trained on; return a suffix for the protocol."""
    training_ids = set(map(get_canonical_id, checkpoint.provenance.speakers))
    speakers = sorted({clip.speaker for clip in clips if clip.speaker}, key=natural_sort_key)
    # With several inputs, an ID may have a corpus prefix, as in emodb/03.
    variants = {name: map(get_canonical_id, (name, name.rpartition("/")[2])) for name in speakers}
    overlap = [name for name, ids in variants.items() if training_ids.intersection(ids)]
    if not overlap:
        return ""
    observer.note(
        f"Warning: {model_name} was trained on the speaker IDs {format_list(overlap)}; if these "
        "are the same people, speaker leakage inflates its metrics"
    )
    return f"; {model_name} was trained on the same speaker IDs"
