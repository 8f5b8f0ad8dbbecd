"""The prosody quartiles of ordinary speech, with which ``explain`` compares a clip.

python -m benchmarks.prosody_quartiles DIRECTORY [STRIDE]
"""

import sys
from pathlib import Path
from typing import get_args

import numpy as np

from emocnn.audio.chunking import SpeechChunker, chunk_speech
from emocnn.explain.prosody import ProsodicProperty, ProsodyAnalysis, measure_clip_property
from models.data import read_audio


def measure_prosody(files: list[Path]) -> dict[ProsodicProperty, list[float]]:
    """Return each property's value in every file that has measurable speech."""
    analyses_by_file = []
    for file in files:
        chunks = chunk_speech(read_audio(file), SpeechChunker())
        analyses = (ProsodyAnalysis(chunk.signal) for chunk in chunks)
        analyses_by_file.append([analysis for analysis in analyses if analysis.is_measurable])
    return {
        name: [measure_clip_property(analyses, name) for analyses in analyses_by_file if analyses]
        for name in get_args(ProsodicProperty)
    }


if __name__ == "__main__":
    directory, stride = [*sys.argv[1:], "1"][:2]
    for name, values in measure_prosody(sorted(Path(directory).iterdir())[:: int(stride)]).items():
        print(name, len(values), *(f"{q:.3g}" for q in np.percentile(values, [25, 50, 75])))
