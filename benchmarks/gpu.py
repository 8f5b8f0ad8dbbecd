"""Whole commands on a GPU, against peers and the CPU: python -m benchmarks.gpu CORPUS

Prints each speed-up and its target, the agreement with the CPU's labels, and auto's thresholds.
"""

import argparse
import csv
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
from huggingface_hub.constants import HF_HOME
from sklearn.metrics import recall_score

from benchmarks.processes import EMOCNN, Command, compare_commands, measure_command
from emocnn.audio import SAMPLE_RATE
from emocnn.config import DataConfig
from emocnn.data.loader import load_clips
from emocnn.utils.device import describe_device, select_device
from emocnn.utils.parallel import get_cpu_count
from models.data import read_audio

PEER = [sys.executable, Path(__file__).with_name("peers").resolve() / "gpu_encoders.py"]
# Directories of the first clips. Whisper large takes too long for all of them on a CPU.
SUBSET_SIZES = {"few": 8, "sample": 500, "all": None}


def write_inputs(corpus: Path, clip_count: int | None) -> None:
    """Write the clips as 16 kHz WAV files in random order, with a manifest for each subset."""
    clips = load_clips(corpus, DataConfig())
    order = np.random.default_rng(0).permutation(len(clips))[:clip_count]
    rows = [(f"{n:06}.wav", clips[i].label, clips[i].speaker) for n, i in enumerate(order)]
    for subset in SUBSET_SIZES:
        Path(subset).mkdir()
    for (name, *_), index in zip(rows, order, strict=True):
        soundfile.write(f"all/{name}", read_audio(clips[index].file), SAMPLE_RATE)
    for subset, size in SUBSET_SIZES.items():
        for name, *_ in rows[:size] if size else ():
            os.link(f"all/{name}", f"{subset}/{name}")
        with open(f"{subset}.csv", "w", newline="") as file:
            cells = [(f"{subset}/{name}", *others) for name, *others in rows[:size]]
            csv.writer(file).writerows([("file", "label", "speaker"), *cells])


def read_labels(path: str) -> np.ndarray:
    with open(path, newline="") as file:
        return np.array([row["label"] for row in csv.DictReader(file)])


def build_predict_command(model: str, subset: str, device: str) -> Command:
    options = ["--model", model, "--prior", "balanced", "--device", device]
    return [*EMOCNN, "predict", subset, *options, "-o", f"{device}.csv", "--overwrite"]


def list_comparisons(device: str) -> Iterator[tuple[str, Command, Command, Sequence[Command]]]:
    """Yield a title, emocnn's command, its peer, and the commands that fill their caches."""
    for model, peer, target in (("large", "whisper-large", 5), ("whisper", "wav2vec2", 2)):
        full, warm_up = (
            (build_predict_command(model, subset, device), [*PEER, peer, subset, device])
            for subset in ("all", "few")
        )
        yield f"predict/{model} (target {target}x)", *full, warm_up
    for name, outputs in (("train", ["-o", "model.safetensors"]), ("evaluate", ["--folds", 5])):
        command = [*EMOCNN, name, "all.csv", "--features", "whisper-base", *outputs, "--device"]
        warm_up = ([*command, device, "--epochs", 1], [*command, "cpu", "--epochs", 1])
        yield f"{name}/cpu (target 3x)", [*command, device], [*command, "cpu"], warm_up


def compare_devices(model: str, subset: str, device: str, repeats: int) -> None:
    """Print the label agreement, and the clip count at which the two devices take equally long."""

    def measure_seconds(name: str, directory: str) -> float:
        command = build_predict_command(model, directory, name)
        return median(measure_command(command).seconds for _ in range(repeats))

    for name in ("cpu", device):
        measure_command(build_predict_command(model, "few", name))  # Converts the encoder.
    few_gain, gain = (
        measure_seconds("cpu", d) - measure_seconds(device, d) for d in ("few", subset)
    )
    expected, cpu_labels, gpu_labels = (read_labels(f"{n}.csv") for n in (subset, "cpu", device))
    cpu_uar, gpu_uar = (
        recall_score(expected, labels, labels=np.unique(expected), average="macro")
        for labels in (cpu_labels, gpu_labels)
    )
    print(
        f"devices/{model}: {(cpu_labels != gpu_labels).mean():.2%} of {len(expected):,} labels "
        f"differ (target 2%); UAR {cpu_uar:.1%} on the CPU and {gpu_uar:.1%} on the GPU"
    )
    if gain <= few_gain:
        print(f"devices/{model}: the GPU gains no time with more clips", flush=True)
        return
    few_count = len(read_labels("few.csv"))
    threshold = max(0, few_count - few_gain * (len(expected) - few_count) / (gain - few_gain))
    print(
        f"devices/{model}: the GPU is faster above {threshold:,.0f} clips, so "
        f"_GPU_CLIPS_PER_CORE in features/scheduling.py is {threshold / get_cpu_count():.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="7,000 labelled clips or more, such as CREMA-D")
    parser.add_argument("--device", default="cuda", help="cpu only checks this script")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"), help="for about 4 GB")
    parser.add_argument("--clips", type=int, help="a limit, applied when --work is created")
    parser.add_argument("--only", default="*", help="a pattern, such as 'predict/*'")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    corpus, device = arguments.corpus.resolve(), select_device(arguments.device, print)
    arguments.work.mkdir(parents=True, exist_ok=True)
    with chdir(arguments.work):
        # A separate feature cache that holds the whole corpus, and the existing downloads.
        os.environ.update(XDG_CACHE_HOME=os.getcwd(), EMOCNN_CACHE_GB="50", HF_HOME=HF_HOME)
        if not Path("all.csv").exists():
            write_inputs(corpus, arguments.clips)
        clip_count = len(read_labels("all.csv"))
        print(f"{clip_count:,} clips, {get_cpu_count()} cores, {describe_device(device)}")
        for title, command, peer_command, warm_up in list_comparisons(device):
            if fnmatch(title.split()[0], arguments.only):
                for warm_up_command in warm_up:
                    measure_command(warm_up_command)
                compare_commands(title, command, peer_command, arguments.repeats)
        for model, subset in (("whisper", "all"), ("large", "sample")):
            if fnmatch(f"devices/{model}", arguments.only):
                compare_devices(model, subset, device, arguments.repeats)


if __name__ == "__main__":
    main()
