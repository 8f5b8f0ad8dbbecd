"""Draw the README's timeline, of a call joined from EmoDB: python docs/make_timeline.py EMODB"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

OUTPUT_PATH = Path(__file__).resolve().with_name("timeline.png")
SAMPLE_RATE = 16_000
# The two speakers alternate. An ID is a speaker, a sentence, an emotion's letter and a take.
CLIP_IDS = (
    "03a01Nc 16a01Nc 03a02Nc 16a02Nb 03a04Nc 16a04Wb 03a05Nd 16a05Wb 03a07Nc 16b01Wa "
    "03b01Nb 16b03Nb 03b02Na 16a07Fa"
)


def main(emodb: Path) -> None:
    signals = []
    for index, name in enumerate(CLIP_IDS.split()):
        signal, _ = soundfile.read(next(emodb.rglob(f"{name}.*")))
        signals.append(np.pad(signal, SAMPLE_RATE // 4)[:, None] * np.eye(2)[index % 2])
    with tempfile.TemporaryDirectory() as directory:
        soundfile.write(Path(directory, "call.wav"), np.concatenate(signals), SAMPLE_RATE)
        command = [sys.executable, "-m", "emocnn", "predict", "call.wav", "--model", "whisper"]
        options = ["--plot", str(OUTPUT_PATH), "--overwrite"]
        subprocess.run([*command, *options], cwd=directory, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
