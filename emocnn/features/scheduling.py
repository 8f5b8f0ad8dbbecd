"""Where a job runs: on the CPU or a GPU, and in this process or sharded over workers."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from emocnn.config import RuntimeConfig
from emocnn.data.types import Clip
from emocnn.utils.device import select_device
from emocnn.utils.parallel import (
    can_start_workers,
    get_cpu_count,
    map_in_processes,
    map_in_processes_spooled,
)

_TYPICAL_CLIP_BYTES = 100_000
# For each core, the clip count above which a GPU repays its start-up time, by feature set prefix.
# These are estimates from CPU timings; benchmarks/gpu.py measures them.
_GPU_CLIPS_PER_CORE = {"whisper-large": 0, "whisper-small": 80, "hf:": 32, "whisper-": 320}
_MAX_SMALL_JOB_CLIPS = 20  # This many run on the CPU, with any feature set and core count.
_MAX_WORKER_COUNT = 16
_SHARD_CLIP_COUNT, _MAX_SHARD_CLIP_COUNT = 32, 256
_MIN_SHARD_COUNT = 16  # Fewer would not amortize the workers' start-up time.
_PROCESS_LOCAL_PREFIXES = ("/dev/fd/", "/dev/stdin", "/proc/")


def resolve_device(runtime: RuntimeConfig) -> RuntimeConfig:
    """Return ``runtime`` with a concrete device, as ``select_device`` chooses it."""
    return replace(runtime, device=select_device(runtime.device, runtime.observer.note))


def prefer_cpu_for_small_job(
    runtime: RuntimeConfig, clips: Sequence[Clip], feature_set_name: str
) -> RuntimeConfig:
    """Resolve the device ``auto`` to the CPU if it would finish ``clips`` sooner than a GPU."""
    if runtime.device != "auto":
        return runtime
    prefix = next(filter(feature_set_name.startswith, _GPU_CLIPS_PER_CORE), None)
    if prefix is None:  # openSMILE, which takes most of the time, runs only on the CPU.
        return replace(runtime, device="cpu")

    def is_at_most(clip_count: int) -> bool:
        sizes = (os.path.getsize(clip.file) for clip in clips if os.path.isfile(clip.file))
        return len(clips) <= clip_count and sum(sizes) <= clip_count * _TYPICAL_CLIP_BYTES

    # The first test spares a single clip the import behind ``get_cpu_count``.
    is_small = is_at_most(_MAX_SMALL_JOB_CLIPS) or is_at_most(
        _GPU_CLIPS_PER_CORE[prefix] * (runtime.jobs or get_cpu_count())
    )
    return replace(runtime, device="cpu") if is_small else runtime


def map_clip_shards[Result](
    function: Callable[[Sequence[Clip], int | None], Iterable[Result]],
    clips: Sequence[Clip],
    jobs: int | None,
    threads_per_worker: int | None,
    *,
    has_large_results: bool = False,
) -> Generator[Result]:
    """Return ``function``'s results in order, using workers if there are enough cores and clips.

    Args:
        function: Takes clips and a thread count, and yields their results in order.
        threads_per_worker: The minimum thread count of a worker, or None to disable workers.
    """
    if threads_per_worker and len(clips) >= _MIN_SHARD_COUNT:
        core_count = jobs or get_cpu_count()
        shards = _shard_by_recording(clips) if core_count >= 2 * threads_per_worker else []
        if len(shards) >= _MIN_SHARD_COUNT and can_start_workers():
            max_workers = min(len(shards) // 2, _MAX_WORKER_COUNT)
            worker_count = min(core_count // threads_per_worker, max_workers)
            thread_count = core_count // worker_count
            map_shards = map_in_processes_spooled if has_large_results else map_in_processes
            yield from map_shards(lambda s: function(s, thread_count), shards, worker_count)
            return
    yield from function(clips, jobs)


def _shard_by_recording(clips: Sequence[Clip]) -> list[Sequence[Clip]]:
    """Split ``clips`` into contiguous shards with no recording in common, or return []."""
    last_indices = {clip.source: index for index, clip in enumerate(clips)}
    shards, start, min_end, shard_bytes = [], 0, 0, 0
    for index, clip in enumerate(clips):
        can_reopen = clip.source.path or callable(clip.source.content)
        is_process_local = not can_reopen or clip.file.startswith(_PROCESS_LOCAL_PREFIXES)
        if is_process_local or clip.source.is_live or index - start == _MAX_SHARD_CLIP_COUNT:
            return []
        min_end = max(min_end, last_indices[clip.source])
        shard_bytes += _estimate_bytes(clip)
        is_full = shard_bytes >= _SHARD_CLIP_COUNT * _TYPICAL_CLIP_BYTES
        if index == min_end and (is_full or index == len(clips) - 1):
            shards.append(clips[start : index + 1])
            start, shard_bytes = index + 1, 0
    return shards


def _estimate_bytes(clip: Clip) -> int:
    with suppress(OSError, ValueError):
        if clip.segment.is_whole:
            return max(_TYPICAL_CLIP_BYTES, os.path.getsize(clip.file))
    return _TYPICAL_CLIP_BYTES
