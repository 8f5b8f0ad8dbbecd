"""Wall time and peak memory of whole processes, on Linux."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import PIPE, TimeoutExpired

import psutil

Command = Sequence[object]

EMOCNN = [Path(sys.executable).with_name("emocnn")]
# A child's peak memory starts at its parent's, so a small process runs between them.
_WRAPPER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status)
"""


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s {self.megabytes:5.0f} MB"


def measure_command(command: Command) -> ResourceUsage:
    """Run ``command``, and return its wall time and its peak memory, workers included."""
    arguments = list(map(str, command))
    wrapped = [sys.executable, "-S", "-c", _WRAPPER_SCRIPT, *arguments]
    process, peak_tree_bytes = psutil.Popen(wrapped, stdout=PIPE, stderr=PIPE, text=True), 0
    while True:
        with suppress(TimeoutExpired):
            stdout, stderr = process.communicate(timeout=0.5)
            break
        with suppress(psutil.NoSuchProcess):
            tree_bytes = sum(child.memory_info().rss for child in process.children(recursive=True))
            peak_tree_bytes = max(peak_tree_bytes, tree_bytes)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{stderr[-2000:]}")
    seconds, peak_process_megabytes = map(float, stdout.split())
    return ResourceUsage(seconds, max(peak_process_megabytes, peak_tree_bytes / 2**20))


def compare_commands(title: str, command: Command, peer_command: Command, repeats: int) -> None:
    """Run the two alternately, and print each one's median time and the speed-up."""
    pairs = [(measure_command(command), measure_command(peer_command)) for _ in range(repeats)]
    usage, peer_usage = (
        ResourceUsage(median(run.seconds for run in runs), max(run.megabytes for run in runs))
        for runs in zip(*pairs, strict=True)
    )
    speedup = peer_usage.seconds / usage.seconds
    print(f"{title:30} emocnn {usage}   peer {peer_usage}   {speedup:5.2f}x", flush=True)
