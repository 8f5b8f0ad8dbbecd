"""Device choice by job size, and worker processes, whose results equal a single thread's."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emocnn
from emocnn.audio.source import AudioSource
from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip
from emocnn.errors import WorkerError
from emocnn.features import scheduling
from emocnn.features.registry import open_feature_set
from emocnn.features.scheduling import map_clip_shards, prefer_cpu_for_small_job
from emocnn.training.featurization import Featurizer, build_dataset_from_audio
from emocnn.utils.parallel import defer_interrupts
from tests.helpers import COMMAND, SAMPLE_PATH, SAMPLE_RATE, read_audio, write_audio

CORE_COUNT = 6

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def pool_sizes(monkeypatch):
    """Record each pool's worker count, and lower the thresholds so that a few clips start one."""
    sizes, original = [], scheduling.map_in_processes
    monkeypatch.setattr(scheduling, "_SHARD_CLIP_COUNT", 2)
    monkeypatch.setattr(scheduling, "_MIN_SHARD_COUNT", 4)
    monkeypatch.setattr(scheduling, "_MAX_WORKER_COUNT", 2)
    monkeypatch.setattr(
        scheduling, "map_in_processes", lambda *args: sizes.append(args[2]) or original(*args)
    )
    return sizes


@pytest.fixture
def mixed_files(toy_corpus):
    """Short clips, with a long, a silent, a corrupt and a missing file in the middle."""
    Path("corrupt.wav").write_bytes(b"RIFF")
    edge_cases = [
        write_audio(Path("long.wav"), np.tile(np.pad(read_audio(), 3 * SAMPLE_RATE), 4)),
        write_audio(Path("silent.wav"), np.zeros(SAMPLE_RATE)),
        "corrupt.wav",
        "missing.wav",
    ]
    files = sorted(toy_corpus.glob("*.wav"))
    return [*files[:5], *edge_cases, *files[5:10]]


def get_files_and_pids(clips, jobs):
    return [(clip.file, os.getpid()) for clip in clips]


@pytest.mark.parametrize("options", [{}, {"timeline": True, "baseline": "auto"}])
def test_predictions_match_a_single_thread(whisper_model, mixed_files, pool_sizes, options):
    results = whisper_model.predict(mixed_files, jobs=CORE_COUNT, **options)
    assert results == whisper_model.predict(mixed_files, jobs=1, **options)
    assert {result.status for result in results} == {"ok", "no_speech", "error"}
    assert pool_sizes == [2]


def test_extracted_features_match_a_single_thread(mixed_files, pool_sizes):
    parallel, serial = (emocnn.extract(mixed_files, jobs=jobs) for jobs in (CORE_COUNT, 1))
    assert np.array_equal(parallel.values, serial.values)
    assert (parallel.skipped, len(parallel.skipped), pool_sizes) == (serial.skipped, 3, [2])


def test_training_dataset_matches_a_single_thread(toy_corpus, pool_sizes):
    clips = [Clip.from_file(file) for file in sorted(toy_corpus.glob("*.wav"))[:8]]
    features = open_feature_set("is09")
    featurizer = Featurizer(features, features.file_chunker, view_count=2)
    parallel, serial = (
        build_dataset_from_audio(clips, featurizer, ["frames"], Path(), RuntimeConfig(jobs=jobs))
        for jobs in (CORE_COUNT, 1)
    )
    assert parallel.store.path.read_bytes() == serial.store.path.read_bytes()
    assert (parallel.example_counts.tolist(), pool_sizes) == ([2] * 8, [2])


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 40)), min_size=1, max_size=12))
def test_shards_preserve_order_and_have_no_recording_in_common(recordings):
    clips = [
        Clip.from_file(f"{name}.wav", start=n)
        for name, segment_count in recordings
        for n in range(segment_count)
    ]
    shards = scheduling._shard_by_recording(clips)
    files = [{clip.file for clip in shard} for shard in shards]
    assert sum(map(len, files)) == len(set().union(*files))
    if shards or len({name for name, _ in recordings}) == len(recordings):
        assert [clip for shard in shards for clip in shard] == clips


@pytest.mark.parametrize(
    ("clip_count", "core_count", "last_clip"),
    [
        (2000, 5, Clip.from_file("a.wav")),
        (400, 64, Clip.from_file("a.wav")),
        (2000, 64, Clip.from_file("-")),
        (2000, 64, Clip.from_file("/dev/fd/3")),
        (2000, 64, Clip(AudioSource.from_array(np.zeros(SAMPLE_RATE), SAMPLE_RATE))),
    ],
)
def test_few_cores_few_clips_and_process_local_audio_run_in_process(
    clip_count, core_count, last_clip
):
    clips = [*(Clip.from_file(f"{index}.wav") for index in range(clip_count)), last_clip]
    results = list(map_clip_shards(get_files_and_pids, clips, core_count, 3))
    assert results == get_files_and_pids(clips, core_count)


@pytest.mark.filterwarnings("ignore:Loky-backed")
def test_daemon_process_starts_no_workers(pool_sizes, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    clips = [Clip.from_file(f"{index}.wav") for index in range(40)]
    assert list(map_clip_shards(get_files_and_pids, clips, CORE_COUNT, 1)) == get_files_and_pids(
        clips, CORE_COUNT
    )


def test_killed_worker_raises_memory_error(pool_sizes):
    clips = [Clip.from_file(f"{index}.wav") for index in range(8)]
    with pytest.raises(MemoryError):
        list(map_clip_shards(lambda *_: psutil.Process().kill(), clips, CORE_COUNT, 1))


@requires_posix
@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        (lambda *_: signal.raise_signal(signal.SIGSEGV), "SIGSEGV"),
        (lambda *_: os._exit(3), "exit status 3"),
    ],
)
def test_worker_crash_is_reported_with_its_cause(crash, cause, pool_sizes, capfd):
    clips = [Clip.from_file(f"{index}.wav") for index in range(8)]
    with pytest.raises(WorkerError, match=rf"crashed \({cause}\)"):
        list(map_clip_shards(crash, clips, CORE_COUNT, 1))
    assert "most recent call" not in capfd.readouterr().err


@requires_posix
def test_sigint_during_worker_startup_reaches_only_the_parent():
    script = "import os, signal; os.kill(os.getpid(), signal.SIGINT)"
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), defer_interrupts():
            os.kill(os.getpid(), signal.SIGINT)
            child = subprocess.run([sys.executable, "-c", script])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert child.returncode == 0


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_closing_the_iterator_terminates_the_workers(pool_sizes):
    def block_after_first_shard(clips, jobs):
        time.sleep(0 if clips[0].file == "0.wav" else 600)
        return [os.getpid()]

    with closing(
        map_clip_shards(
            block_after_first_shard, [Clip.from_file(f"{n}.wav") for n in range(40)], CORE_COUNT, 1
        )
    ) as results:
        assert psutil.pid_exists(worker := next(results))
    assert not psutil.pid_exists(worker)


def test_script_without_a_main_guard_runs_once():
    short = write_audio(
        Path("short.wav"), read_audio()[SAMPLE_RATE : SAMPLE_RATE + SAMPLE_RATE // 2]
    )
    for index in range(600):
        shutil.copy(short, f"{index}.wav")
    Path("script.py").write_text(
        "import emocnn\nprint('started')\nprint(len(emocnn.extract('.', jobs=4).clips))"
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (process.stdout.split(), process.stderr) == (["started", "601"], "")


@requires_posix
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(signum):
    for index in range(600):
        os.symlink(SAMPLE_PATH, f"{index}.wav")
    options = ["--model", "is09", "--format", "jsonl", "--device", "cpu", "--jobs", 2]
    command = [*COMMAND, "predict", *Path().glob("*.wav"), *map(str, options)]
    # A background job inherits an ignored SIGINT, and would pass that on to the command.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    with process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children()
        process.send_signal(signum)
        stderr = process.communicate(timeout=60)[1].decode()  # Waits for the children's pipes.
    assert len(children) >= 2 and "Traceback" not in stderr
    assert signum == signal.SIGKILL or (process.returncode, "Warning" in stderr) == (130, False)


@pytest.mark.parametrize(("clip_count", "expected"), [(1, "cpu"), (15, "cpu"), (21, "auto")])
def test_whisper_large_uses_a_gpu_for_all_but_a_few_clips(clip_count, expected):
    clips = [Clip.from_file(SAMPLE_PATH)] * clip_count
    assert prefer_cpu_for_small_job(RuntimeConfig(), clips, "whisper-large").device == expected


@pytest.mark.parametrize(
    ("feature_set_name", "core_count", "expected"),
    [("whisper-base", 2, "auto"), ("whisper-base", 16, "cpu"), ("is09", 1, "cpu")],
)
def test_gpu_threshold_depends_on_the_core_count(feature_set_name, core_count, expected):
    clips, runtime = [Clip.from_file(SAMPLE_PATH)] * 2000, RuntimeConfig(jobs=core_count)
    assert prefer_cpu_for_small_job(runtime, clips, feature_set_name).device == expected


def test_sources_with_a_loader_are_sharded():
    clips = [Clip(AudioSource.from_loader(bytes, name=f"{index}.wav")) for index in range(96)]
    assert list(map(len, scheduling._shard_by_recording(clips))) == [32, 32, 32]
