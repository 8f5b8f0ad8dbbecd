"""Train the files in models/builtin: python -m models.train DATA"""

import argparse
from pathlib import Path
from typing import get_args

from safetensors.numpy import save_file

from emocnn.checkpoint.discovery import get_built_in_path
from emocnn.checkpoint.format import Checkpoint, read_checkpoint, write_checkpoint
from emocnn.cli.console import ConsoleObserver
from emocnn.config import Device, RuntimeConfig
from emocnn.features.extraction import (
    GENERIC_POST_FILTER_KEY,
    IS09_POST_FILTER_FILE,
    POST_FILTER_FILE,
)
from emocnn.features.registry import open_feature_set
from emocnn.features.scheduling import resolve_device
from emocnn.utils.resources import get_built_in_directory
from models.data import DataRoot
from models.embedding import load_embeddings
from models.post_filter import DetectedChunks, collect_detected_chunks, fit_post_filter
from models.recipe import compute_soft_labels, train_model
from models.settings import MODELS, ModelSettings

_POST_FILTERS = "post-filters"
# For each file and feature set, the stride over the training chunks. Whisper large is slow.
_POST_FILTER_STRIDES = {
    POST_FILTER_FILE: {GENERIC_POST_FILTER_KEY: 1, "whisper-base": 1, "whisper-large": 16},
    IS09_POST_FILTER_FILE: {"is09": 1},
}


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a directory that contains corpora and everyday")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--device", choices=get_args(Device), default="cpu")


def train_with_teacher(
    data_root: DataRoot,
    settings: ModelSettings,
    teacher: Checkpoint | None,
    runtime: RuntimeConfig,
    seed: int = 0,
) -> Checkpoint:
    """Return a model trained on ``settings.corpora``, and distilled from any ``teacher``."""
    soft_labels = None
    if teacher and settings.teacher:
        teacher_settings = MODELS[settings.teacher]
        with load_embeddings(data_root, teacher_settings, settings.corpora, runtime) as embeddings:
            soft_labels = compute_soft_labels(teacher, embeddings.dataset, runtime.device)
    with load_embeddings(data_root, settings, settings.corpora, runtime) as embeddings:
        return train_model(settings, embeddings, runtime, soft_labels, seed)


def write_post_filters(data_root: DataRoot, runtime: RuntimeConfig) -> None:
    detected = collect_detected_chunks(data_root, runtime.jobs)
    for file_name, strides in _POST_FILTER_STRIDES.items():
        weights = {}
        for name, stride in strides.items():
            features = None if name == GENERIC_POST_FILTER_KEY else open_feature_set(name, runtime)
            sample = DetectedChunks(detected.chunks[::stride], detected.is_speech[::stride])
            weights[name] = fit_post_filter(sample, features, runtime.jobs)
        save_file(weights, get_built_in_directory() / file_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    # In this order: the models train on what the post-filters accept, and is09 needs its teacher.
    steps = [_POST_FILTERS, *MODELS]
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    arguments = parser.parse_args()
    data_root = DataRoot(arguments.data)
    with ConsoleObserver() as observer:
        runtime = resolve_device(RuntimeConfig(arguments.device, arguments.jobs, observer=observer))
        if _POST_FILTERS in arguments.only:
            write_post_filters(data_root, runtime)
        for name in filter(arguments.only.__contains__, MODELS):
            settings = MODELS[name]
            teacher = (
                read_checkpoint(get_built_in_path(settings.teacher)) if settings.teacher else None
            )
            checkpoint = train_with_teacher(data_root, settings, teacher, runtime)
            write_checkpoint(checkpoint, get_built_in_path(name))
            observer.note(f"Wrote {get_built_in_path(name)}")


if __name__ == "__main__":
    main()
