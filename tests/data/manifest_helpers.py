"""Creates empty audio files and manifests in the working directory, and loads them."""

from pathlib import Path

from emocnn.api.data import load_labeled_data
from emocnn.callbacks import NULL_OBSERVER
from emocnn.config import DataConfig
from emocnn.data.loader import load_clips


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_manifest(*lines, name="s.csv"):
    """Write ``lines`` to ``name``, and create a.wav, b.wav and c.wav."""
    create_files("a.wav", "b.wav", "c.wav", name)
    Path(name).write_text("\n".join(lines), "utf-8")
    return name


def load_rows(inputs, **options):
    """Return the (file, label, speaker) of each clip of ``inputs``."""
    clips = load_clips(inputs, DataConfig(**options))
    return [(Path(clip.file).as_posix(), clip.label, clip.speaker) for clip in clips]


def load_labels(inputs, **options):
    return [label for _, label, _ in load_rows(inputs, **options)]


def load_training_clips(*inputs, observer=NULL_OBSERVER, **options):
    """Return the clips that have targets, as ``train`` and ``evaluate`` load them."""
    return load_labeled_data(inputs, DataConfig(**options), observer=observer).clips


def load_prediction_clips(inputs, **options):
    return load_clips(inputs, DataConfig(**options), with_labels=False)
