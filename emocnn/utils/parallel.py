"""Order-preserving parallel maps on threads and on worker processes."""

import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import chain, islice
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

from emocnn.errors import WorkerError

_PREFETCH_PER_THREAD, _PREFETCH_PER_WORKER = 6, 2


@cache
def get_cpu_count() -> int:
    """Return the core count that the affinity mask and the container's quota allow."""
    import joblib

    return int(joblib.cpu_count())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    jobs: int | None = None,
    prefetch_per_thread: int = _PREFETCH_PER_THREAD,
) -> Iterator[Result]:
    """Map on ``jobs`` threads (default: one per core), in order and with bounded prefetching."""
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    jobs = (jobs or get_cpu_count()) if len(first_items) > 1 else 1
    if jobs == 1:
        yield from map(function, chain(first_items, remaining))
        return
    pool = _get_thread_pool(jobs, os.getpid())
    futures = (pool.submit(function, item) for item in chain(first_items, remaining))
    pending = deque(islice(futures, prefetch_per_thread * jobs))
    try:
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))
    finally:
        wait([future for future in pending if not future.cancel()])


def can_start_workers() -> bool:
    """Return False inside a worker process, and on a system that forbids multiprocessing."""
    import joblib

    return not parent_process() and joblib.effective_n_jobs(2) > 1


def map_in_processes[Shard, Result](
    function: Callable[[Shard], Iterable[Result]], shards: Iterable[Shard], worker_count: int
) -> Generator[Result]:
    """Yield the concatenated results of ``function`` on each shard. Each worker loads it once."""
    import cloudpickle
    from joblib.externals.loky import ProcessPoolExecutor

    # Unlike multiprocessing's workers, loky's do not re-execute the caller's script.
    environment = {"OPENBLAS_NUM_THREADS": "1"}
    pool = ProcessPoolExecutor(
        worker_count, initializer=initialize_worker, initargs=(os.getpid(),), env=environment
    )
    # Sent with each shard: as an initializer argument, it would serialize the workers' start-up.
    pickled_function = cloudpickle.dumps(function)
    futures = (pool.submit(_process_shard, pickled_function, shard) for shard in shards)
    pending: deque[Future[list[Result]]] = deque()
    try:
        with translate_worker_errors():
            with defer_interrupts():
                pending.extend(islice(futures, _PREFETCH_PER_WORKER * worker_count))
            while pending:
                results = pending.popleft().result()
                pending.extend(islice(futures, 1))
                yield from results
    finally:
        # loky prints a traceback if it shuts down before it has queued every submitted task.
        while not all(future.running() or future.done() for future in pending):
            time.sleep(0.001)
        pool.shutdown(kill_workers=True)


def map_in_processes_spooled[Shard, Result](
    function: Callable[[Shard], Iterable[Result]], shards: Iterable[Shard], worker_count: int
) -> Iterator[Result]:
    """Like ``map_in_processes``, for large results: they pass through temporary files.

    No process then holds a whole shard's results, which for a long recording have no bound.
    """
    with tempfile.TemporaryDirectory(prefix="emocnn-", ignore_cleanup_errors=True) as directory:

        def write_results(shard: Shard) -> list[str]:
            descriptor, name = tempfile.mkstemp(dir=directory)
            with open(descriptor, "wb") as file:
                for result in function(shard):
                    pickle.dump(result, file)
            return [name]

        with closing(map_in_processes(write_results, shards, worker_count)) as names:
            for path in map(Path, names):
                with path.open("rb") as file:
                    while file.peek(1):
                        yield pickle.load(file)
                path.unlink()


@contextmanager
def translate_worker_errors() -> Iterator[None]:
    """Raise ``MemoryError`` if a worker gets the OOM killer's SIGKILL, else ``WorkerError``."""
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    try:
        yield
    except TerminatedWorkerError as error:
        # loky gives exit codes only in its message, as in "SIGSEGV(-11)", and none on Windows.
        causes = {
            f"exit status {code}" if name in ("EXIT", "UNKNOWN") else name
            for name, code in re.findall(r"([A-Z0-9]+)\((-?\d+)\)", str(error))
        }
        if causes == {"SIGKILL"}:
            raise MemoryError from None
        detail = f" ({', '.join(sorted(causes))})" if causes else ""
        raise WorkerError(
            f"a worker process crashed{detail}; --jobs 1 runs without workers"
        ) from error


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block ends, and block SIGINT in workers started in it.

    An interrupt would otherwise print a traceback from each worker that is still importing, and
    leave the pool partly initialized.
    """
    deferred_signals: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signum in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(signum)):
                        stack.callback(signal.signal, signum, handler)
                        signal.signal(signum, lambda signum, _: deferred_signals.append(signum))
            if sys.platform != "win32":  # Children inherit the signal mask.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            yield
    finally:
        if deferred_signals:
            signal.raise_signal(deferred_signals[0])


def initialize_worker(parent_pid: int) -> None:
    """Make this worker process ignore SIGINT, and exit when its parent does."""

    def exit_after_parent() -> None:
        if sys.platform == "win32":  # There, an orphan's parent PID does not change.
            parent_process().join()
        while sys.platform != "win32" and os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The parent reports a crash in one line. Unless this is set, loky also dumps every stack.
    os.environ.setdefault("PYTHONFAULTHANDLER", "")
    threading.Thread(target=exit_after_parent, daemon=True).start()


@cache
def _get_thread_pool(thread_count: int, pid: int) -> ThreadPoolExecutor:
    """Return a persistent pool for each ``pid``, since a forked child inherits no threads."""
    return ThreadPoolExecutor(thread_count, "emocnn")


_unpickle_once: Callable[[bytes], Any] = cache(pickle.loads)


def _process_shard(pickled_function: bytes, shard: object) -> list[object]:
    return list(_unpickle_once(pickled_function)(shard))
