"""emocnn and its peers alternately on the same files: python -m benchmarks.speed CORPORA PEERS"""

import argparse
import csv
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from fnmatch import fnmatch
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks.perturbations import encode_audio
from benchmarks.processes import EMOCNN, Command, compare_commands, measure_command
from emocnn.audio import SAMPLE_RATE
from emocnn.config import DataConfig
from emocnn.data.loader import load_clips
from emocnn.utils.parallel import get_cpu_count
from models.data import read_audio

PEERS = Path(__file__).with_name("peers").resolve()
CLIP_COUNT, SHORT_CLIP_COUNT, SEGMENT_COUNT = 2000, 100_000, 10_000
PAPER_EPOCHS = 10
LARGE_CLIP_COUNTS = {"padded": 12, "true-length": 40}
BYTES_LOOP_SCRIPT = """
import emocnn, pathlib
model = emocnn.load("whisper")
for file in pathlib.Path("16k").iterdir():
    model.predict(file.read_bytes())
"""


def list_comparisons(python: Path) -> Iterator[tuple[str, Command, Command]]:
    predict, cpu_count = [*EMOCNN, "predict"], get_cpu_count()
    yield "predict/many/wav2vec2", [*predict, "16k"], [python, PEERS / "wav2vec2.py", "16k"]
    released = [python, "-m", "emocnn", "predict", "16k", "--model", "whisper"]
    yield "predict/many/0.1.0", [*predict, "16k"], released
    for padding, count in LARGE_CLIP_COUNTS.items():
        command = [*predict, f"first-{count}", "--model", "large"]
        peer = [python, PEERS / "whisper_large.py", f"first-{count}", padding]
        yield f"predict/large/{padding}", command, peer
    infer = [python, "-m", "nkululeko.infer", "bundle"]
    yield "predict/one/nkululeko", [*predict, "one.wav"], [*infer, "--file", "one.wav"]
    for directory in ("16k", "48k-stereo"):
        peer = [python, PEERS / "smile_files.py", directory, "peer.npy", cpu_count]
        yield f"extract/{directory}", [*EMOCNN, "extract", directory, "-o", "output.npy"], peer
    train = ["train", "feats.npy", "--plain", "--recipe", "paper", "-o", "output.safetensors"]
    # On torch, because the TensorFlow backend crashed while training this network.
    keras = ["env", "KERAS_BACKEND=torch", python, PEERS / "keras_multiscale.py", "feats.npy"]
    yield "train/keras", [*EMOCNN, *train, "--arch", "multiscale"], [*keras, PAPER_EPOCHS]


def list_standalone_commands() -> Iterator[tuple[str, Command]]:
    for title, arguments in {
        "help": "--help",
        "explain": "explain one.wav",
        "predict-large-one": "predict one.wav --model large",
        "predict-is09": "predict 16k --model is09",
        "predict-m4a": "predict m4a",
        "call-18-minutes": "predict 18.wav --timeline",
        "call-3-hours": "predict 180.wav --timeline",
        "10000-segments": "predict 180.wav --segments segments.csv",
        "predict-2000-short": "predict 2000",
        "predict-100000-short": "predict 100000",
    }.items():
        yield f"standalone/{title}", [*EMOCNN, *arguments.split()]
    yield "standalone/bytes-in-a-loop", [sys.executable, "-c", BYTES_LOOP_SCRIPT]
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first", "again"):
            arguments = ["train", "corpora/emodb", "-o", "output.safetensors"]
            yield f"standalone/train-{run}", ["env", f"XDG_CACHE_HOME={cache}", *EMOCNN, *arguments]


def write_inputs(corpora: Path, python: Path) -> None:
    """Write CREMA-D's first clips in each format, long calls of them, and nkululeko's model."""
    for directory in ("16k", "48k-stereo", "m4a", "2000", "100000"):
        Path(directory).mkdir()
    Path("corpora").symlink_to(corpora)
    clips = load_clips(corpora / "crema-d", DataConfig())[:CLIP_COUNT]
    signals = [read_audio(clip.file) for clip in clips]
    names = [Path(clip.file).with_suffix(".wav").name for clip in clips]
    for name, signal in zip(names, signals, strict=True):
        soundfile.write(f"16k/{name}", signal, SAMPLE_RATE)
        upsampled = soxr.resample(signal, SAMPLE_RATE, 48_000)
        soundfile.write(f"48k-stereo/{name}", np.column_stack([upsampled, upsampled]), 48_000)
        encode_audio(Path("m4a", name).with_suffix(".m4a"), signal, "aac")
    os.link(f"16k/{names[0]}", "one.wav")
    for count in LARGE_CLIP_COUNTS.values():
        Path(f"first-{count}").mkdir()
        for name in names[:count]:
            os.link(f"16k/{name}", f"first-{count}/{name}")
    for index, signal in enumerate(signals):
        start = max(0, int(np.abs(signal).argmax()) - SAMPLE_RATE // 2)
        soundfile.write(f"2000/{index}.wav", signal[start : start + SAMPLE_RATE], SAMPLE_RATE)
    for index in range(SHORT_CLIP_COUNT):
        os.link(f"2000/{index % CLIP_COUNT}.wav", f"100000/{index}.wav")
    for minutes in (18, 180):
        with soundfile.SoundFile(f"{minutes}.wav", "w", SAMPLE_RATE, 2) as file:
            for signal, channel_gains in zip(cycle(signals), cycle(np.eye(2))):
                file.write(np.pad(signal, (0, SAMPLE_RATE // 2))[:, None] * channel_gains)
                if file.frames >= minutes * 60 * SAMPLE_RATE:
                    break
    with open("segments.csv", "w") as manifest:
        segments = [(second, second + 1, second % 2) for second in range(SEGMENT_COUNT)]
        csv.writer(manifest).writerows([("start", "end", "speaker"), *segments])
    with open("nkululeko.csv", "w") as manifest:
        rows = [(Path("16k", n).resolve(), c.label) for n, c in zip(names, clips, strict=True)]
        csv.writer(manifest).writerows([("file", "emotion"), *rows[:300]])
    config = ["--config", PEERS / "nkululeko.ini"]
    measure_command([python, "-m", "nkululeko.nkululeko", *config])
    measure_command([python, "-m", "nkululeko.bundle", *config, "--output", "bundle"])
    for command in (EMOCNN, [python, "-m", "emocnn"]):  # These download, if necessary.
        measure_command([*command, "predict", "one.wav", "--model", "whisper"])
    measure_command([*EMOCNN, "predict", "one.wav", "--model", "large"])
    measure_command([python, PEERS / "wav2vec2.py", "none"])
    measure_command([*EMOCNN, "extract", "16k", "-o", "feats.npy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="a directory that contains crema-d and emodb")
    parser.add_argument(
        "peers", type=Path, help="an environment with peers/requirements.txt and emocnn 0.1.0"
    )
    parser.add_argument("--work", type=Path, default=Path("build/speed"), help="for 3 GB of audio")
    parser.add_argument("--only", default="*", help="a pattern, such as 'extract/*'")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the peers.
    corpora, python = arguments.corpora.resolve(), arguments.peers.resolve() / "bin" / "python"
    arguments.work.mkdir(parents=True, exist_ok=True)
    with chdir(arguments.work):
        if not Path("feats.npy").exists():
            write_inputs(corpora, python)
        for title, command, peer_command in list_comparisons(python):
            if fnmatch(title, arguments.only):
                compare_commands(title, command, peer_command, arguments.repeats)
        for title, command in list_standalone_commands():
            if fnmatch(title, arguments.only):
                print(f"{title:30} emocnn {measure_command(command)}", flush=True)


if __name__ == "__main__":
    main()
