"""The graph of export --input audio, compared with predict: python -m benchmarks.export DATA"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.metrics import recall_score

import emocnn
from benchmarks.everyday import load_ordinary_speech
from emocnn.audio import SAMPLE_RATE
from emocnn.utils.tensors import Floats
from models.data import ACTED, DataRoot, read_audio


def compare_predictions(
    model: emocnn.Model,
    session: onnxruntime.InferenceSession,
    signals: list[Floats],
    true_labels: list[str] | None = None,
) -> Iterator[str]:
    """Yield the agreement, CPU times and UARs. ``no_speech`` counts as a label, and as an error."""
    start = time.process_time()
    probabilities, labels = zip(*(session.run(None, {"audio": s}) for s in signals), strict=True)
    graph_seconds = (middle := time.process_time()) - start
    results = model.predict(signals, SAMPLE_RATE, prior="balanced", jobs=1)
    predict_seconds = time.process_time() - middle
    actual, expected = np.concatenate(labels), [r.label or r.status for r in results]
    differences = [
        np.abs(row - list(result.probabilities.values())).max()
        for row, result in zip(probabilities, results, strict=True)
        if result.probabilities
    ]
    yield f"{len(signals)} utterances, {np.mean(actual == expected):.1%} with the same label"
    yield f"max probability difference: median {np.median(differences):.3f}"
    audio_seconds = sum(map(len, signals)) / SAMPLE_RATE
    for name, predicted, seconds in (
        ("graph", actual, graph_seconds),
        ("predict", expected, predict_seconds),
    ):
        yield f"{name}: {1000 * seconds / audio_seconds:.1f} ms of CPU per second of audio"
        if true_labels:
            uar = recall_score(true_labels, predicted, labels=list({*true_labels}), average="macro")
            yield f"{name}: UAR {uar:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains corpora/ and everyday/")
    parser.add_argument("--model", default="whisper")
    parser.add_argument("--corpora", nargs="*", choices=ACTED, default=["ravdess"])
    parser.add_argument("--step", type=int, default=1, help="use every nth utterance")
    arguments = parser.parse_args()
    model, data_root = emocnn.load(arguments.model, device="cpu"), DataRoot(arguments.data)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as directory:
        # The everyday prior would hide differences, since it makes most labels neutral.
        model.export(path := Path(directory, "model.onnx"), input="audio", prior="balanced")
        print(f"size  {path.stat().st_size / 1e6:.1f} MB", flush=True)
        session = onnxruntime.InferenceSession(path, options)
    model.get_backend()  # Loads the encoder before the timing.

    def print_comparison(name: str, signals: list[Floats], labels: list[str] | None = None) -> None:
        for line in compare_predictions(model, session, signals, labels):
            print(f"{name}  {line}", flush=True)

    for name in arguments.corpora:
        clips = [c for c in data_root.load_clips(name) if c.label in model.classes]
        clips = clips[:: arguments.step]
        print_comparison(name, [read_audio(c.file) for c in clips], [c.label for c in clips])
    for name, signals in load_ordinary_speech(data_root).items():
        print_comparison(name, signals[:: arguments.step])


if __name__ == "__main__":
    main()
