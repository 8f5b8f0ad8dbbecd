"""Every accuracy figure in the docs: python -m benchmarks.accuracy DATA"""

import argparse
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks import everyday, folds, unseen_corpus
from benchmarks.faithfulness import measure_faithfulness
from benchmarks.timeline_recall import measure_timeline_recall
from emocnn.checkpoint.discovery import BUILT_IN_MODELS
from emocnn.config import RuntimeConfig
from emocnn.features.scheduling import resolve_device
from models.data import ACTED, DataRoot
from models.train import add_common_arguments

type Measurement = Callable[[], Iterator[str]]

_SHIPPED_MEASUREMENTS = (
    everyday.measure_neutrality,
    everyday.measure_non_speech_rejection,
    everyday.measure_false_rejection,
    everyday.measure_invariance,
    everyday.measure_device_agreement,
    measure_faithfulness,
    measure_timeline_recall,
)
_UNSEEN_MEASUREMENTS = (
    unseen_corpus.measure_accuracy,
    unseen_corpus.measure_seed_spread,
    unseen_corpus.measure_with_ravdess,
    unseen_corpus.measure_channel_robustness,
    unseen_corpus.measure_enrollment,
    unseen_corpus.measure_fine_tuning,
)


def list_measurements(
    data_root: DataRoot, model_directory: Path, runtime: RuntimeConfig
) -> dict[str, Measurement]:
    """Return each measurement under the name that ``--only`` matches."""
    measurements: dict[str, Measurement] = {}
    models = unseen_corpus.LeaveOneCorpusOut(data_root, model_directory, runtime)
    groups = ("shipped", _SHIPPED_MEASUREMENTS, data_root), ("unseen", _UNSEEN_MEASUREMENTS, models)
    for name in BUILT_IN_MODELS:
        for group, functions, argument in groups:
            for function in functions:
                title = f"{group}/{name}/{function.__name__.removeprefix('measure_')}"
                measurements[title] = partial(function, name, argument)
    for features, systems in folds.SYSTEMS.items():
        for name, system in systems.items():
            for corpus in ACTED:
                measure = partial(folds.measure_folds, features, system, corpus, data_root, runtime)
                measurements[f"folds/{features}/{name}/{corpus}"] = measure
    measurements["ratings/intensity"] = partial(folds.measure_intensity, data_root, runtime)
    measurements["ratings/votes"] = partial(folds.measure_votes, data_root, runtime)
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="patterns, such as 'folds/*/emodb'"
    )
    parser.add_argument("--work", type=Path, default=Path("build/left-out"), help="for models")
    parser.add_argument(
        "--debian", type=Path, default=Path("/"), help="where Debian's sound packages are unpacked"
    )
    arguments = parser.parse_args()
    runtime = resolve_device(RuntimeConfig(arguments.device, arguments.jobs))
    data_root = DataRoot(arguments.data, arguments.debian)
    measurements = list_measurements(data_root, arguments.work, runtime)
    names = (name for pattern in arguments.only for name in measurements if fnmatch(name, pattern))
    for name in dict.fromkeys(names):
        for line in measurements[name]():
            print(f"{name}  {line}", flush=True)


if __name__ == "__main__":
    main()
