"""The recordings that the built-in models and the VAD post-filters are trained on."""

import csv
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from emocnn.api.data import load_labeled_data
from emocnn.audio.augment import Augmentation
from emocnn.audio.decode import AudioReader
from emocnn.audio.source import AudioSource, Segment
from emocnn.config import DataConfig
from emocnn.data.paths import find_audio_files
from emocnn.data.types import Clip
from emocnn.nets.heads import ClassificationHead
from emocnn.utils.resources import get_built_in_directory
from emocnn.utils.tensors import Floats
from models.music import synthesize_music

ACTED = ("emodb", "ravdess", "crema-d", "banglaser")
COMMERCIAL_ACTED = tuple(name for name in ACTED if name != "ravdess")
ORDINARY = ("commonvoice", "speechocean")
CLASSES = ("anger", "disgust", "fear", "happiness", "neutral", "sadness")
HEAD = ClassificationHead(CLASSES, prior="everyday")
NEUTRAL_INDEX = CLASSES.index("neutral")

_MUSIC_PIECE_COUNT = 160
_WHOLE_RECORDING = Segment()


@dataclass(frozen=True)
class DataRoot:
    """
    Attributes:
        path: The directory that contains ``corpora`` and ``everyday``.
        debian_root: Where Debian's sound packages are installed or unpacked, for benchmarks.
    """

    path: Path
    debian_root: Path = Path("/")

    def get_corpus_directory(self, name: str) -> Path:
        return self.path / ("corpora" if name in ACTED else "everyday") / name

    def load_clips(self, name: str) -> list[Clip]:
        """Return the clips of one corpus, with the corpus's name in each speaker ID."""
        clips = load_labeled_data([self.get_corpus_directory(name)], DataConfig()).clips
        return [replace(c, corpus=name).with_segment(speaker=f"{name}/{c.speaker}") for c in clips]

    @cached_property
    def sounds(self) -> list[Floats]:
        """The ESC-10 clips whose licence allows commercial use. A name's 2nd field is its ID."""
        with (get_built_in_directory() / "sound-credits.csv").open(encoding="utf-8") as file:
            allowed_ids = {r["freesound_id"] for r in csv.DictReader(file) if r["used"] == "yes"}
        files = find_audio_files(self.get_corpus_directory("sounds"))
        return [read_audio(file) for file in files if Path(file).stem.split("-")[1] in allowed_ids]

    @cached_property
    def augmentation(self) -> Augmentation:
        """The same for acted and ordinary speech, so the channel does not predict the class."""
        speech = [read_audio(clip.file) for clip in self.load_clips("commonvoice")[::12]]
        backgrounds = [*self.sounds, *map(synthesize_music, range(_MUSIC_PIECE_COUNT))]
        return _ReloadedAugmentation(0.55, (8, 30), 0.35, backgrounds, speech, self.path)


@dataclass(frozen=True, eq=False)
class _ReloadedAugmentation(Augmentation):
    """A worker process loads the background recordings itself, since they are slow to pickle."""

    data_path: Path = Path()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (DataRoot(self.data_path), "augmentation")


def read_audio(file: str | Path, segment: Segment = _WHOLE_RECORDING) -> Floats:
    return AudioReader(AudioSource(str(file))).read_signal(segment)
