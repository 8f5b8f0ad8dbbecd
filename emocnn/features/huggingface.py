"""Downloads through huggingface_hub, with fast offline detection and progress callbacks."""

import errno
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from emocnn.callbacks import Observer
from emocnn.errors import EncoderUnavailableError, OfflineError
from emocnn.utils.text import describe_error

_MEGABYTE = 10**6
_MIN_LOGGED_MEGABYTES = 10
_CONNECTION_ATTEMPTS, _RETRY_SECONDS = 2, 1
_UNREACHABLE_ERRNOS = (errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH, errno.ECONNREFUSED)
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def fetch_file(
    repository: str, name: str, revision: str, observer: Observer, remedy: str | None = None
) -> Path | None:
    """Return the cached path of a file, downloading it if necessary; None if it does not exist.

    Args:
        remedy: Ends an error's message. The default suits an encoder.

    Raises:
        OfflineError: If the file is not cached, and the network is unreachable.
        EncoderUnavailableError: If the download fails for any other reason.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name, revision=revision)
    is_pinned = is_commit_hash(revision)
    if cached is not None and is_pinned:  # A path, or the sentinel for a nonexistent file.
        return Path(cached) if isinstance(cached, str) else None
    remedy = remedy or f"connect to huggingface.co, or pass --encoder a directory with its {name}"
    try:
        if cause := _find_offline_cause(repository, name, revision):
            if isinstance(cached, str):
                return Path(cached)
            raise OfflineError(f"{repository} is not cached, and {cause}; {remedy}")
        remote = hf_hub_download(repository, name, revision=revision, dry_run=True)
        byte_count = remote.file_size if remote.will_download and remote.file_size else 0
        with _track_download(repository, byte_count, observer) as progress_bar:
            path = hf_hub_download(repository, name, revision=revision, tqdm_class=progress_bar)
        return Path(path)
    except errors.RemoteEntryNotFoundError:
        return None
    except OfflineError:
        raise
    except Exception as error:  # Each transport and proxy has its own exception types.
        cause = describe_error(error.__cause__ or error)
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            remedy = "set HF_HOME to a writable directory with free space"
        raise EncoderUnavailableError(
            f"{repository} is not cached, and could not be downloaded ({cause}); {remedy}"
        ) from error


def is_commit_hash(revision: str) -> bool:
    return len(revision) == 40 and set(revision) <= set("0123456789abcdef")


def _find_offline_cause(repository: str, name: str, revision: str) -> str | None:
    """Return why no connection can be opened, without huggingface_hub's half minute of retries."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    cause = None
    for attempt in range(_CONNECTION_ATTEMPTS):
        time.sleep(attempt * _RETRY_SECONDS)
        try:
            get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
        except Exception as error:  # If a server responded, the download retries and reports it.
            if connection_error := _describe_connection_error(error):
                cause = f"there is no network ({connection_error})"
                continue
        return None
    return cause


def _describe_connection_error(error: BaseException | None) -> str | None:
    """Return why the host is unreachable, if ``error`` or one of its causes says that it is."""
    from httpx2 import ConnectTimeout

    while error is not None:
        if isinstance(error, ConnectTimeout):
            return "the connection timed out"
        is_dns_error = isinstance(error, socket.gaierror)
        if isinstance(error, OSError) and (is_dns_error or error.errno in _UNREACHABLE_ERRNOS):
            return error.strerror or describe_error(error)
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def _track_download(repository: str, byte_count: int, observer: Observer) -> Iterator[Any]:
    """Log a download, and yield a tqdm class that reports its megabytes to ``observer``.

    A ``byte_count`` of 0 means that the size is unknown, or that the file is already cached.
    """
    from tqdm import tqdm

    megabytes, lock = round(byte_count / _MEGABYTE), threading.Lock()
    steps: Iterator[int] = iter(())
    if megabytes >= _MIN_LOGGED_MEGABYTES:
        observer.note(f"Downloading {megabytes:,} MB of {repository}, once")
        steps = iter(observer.track(range(megabytes), "Downloading, MB", megabytes))
    reported_count = next(steps, megabytes)

    class ObservedBar(tqdm):  # type: ignore[misc]
        def __init__(self, **kwargs: Any) -> None:
            super().__init__(total=kwargs.get("total"), disable=True)

        def update(self, n: int = 1) -> None:
            nonlocal reported_count
            self.n += n
            if byte_count and self.n > 2 * byte_count + _MEGABYTE:
                raise OSError(f"the response exceeds its declared size of {byte_count:,} bytes")
            with lock:  # A Xet download has two bars, which other threads update.
                while reported_count < min(self.n // _MEGABYTE, megabytes):
                    reported_count = next(steps, megabytes)

    yield ObservedBar
    for _ in steps:
        pass
