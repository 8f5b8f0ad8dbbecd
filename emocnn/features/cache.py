"""On-disk caches. Every entry can be recomputed, and a corrupt one is treated as missing."""

import errno
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load, save

from emocnn.errors import UsageError
from emocnn.utils.text import describe_error

_SIZE_VARIABLE, _DEFAULT_GIGABYTES = "EMOCNN_CACHE_GB", 10
_DIRECTORY_MODE = 0o700  # Features reveal some of the words, and the speaker's identity.
_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def get_cache_directory() -> Path:
    """Return ``$XDG_CACHE_HOME/emocnn`` or ``~/.cache/emocnn``, on every platform."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "emocnn")


def read_cache_file(path: Path) -> bytes | None:
    """Return the content from ``write_cache_file``, or None if it is missing or corrupt."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return _verify_checksum(file.read(4), file.readall())
    return None


def write_cache_file(path: Path, content: bytes) -> None:
    """Write ``content`` atomically, with a checksum. I/O errors are ignored."""
    temporary_path = path.with_name(f"{os.urandom(8).hex()}.part")
    with suppress(OSError):
        try:
            path.parent.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.writelines([_compute_checksum(content), content])
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _verify_checksum(checksum: bytes, content: bytes) -> bytes | None:
    return content if content and checksum == _compute_checksum(content) else None


class ArrayStore:
    """A persistent, thread-safe map from strings to dicts of arrays. I/O errors raise OSError."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._settings: dict[str, Any] = {"eviction_policy": "none"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        """Return the arrays under ``key``, or None if they are missing or corrupt."""
        entry = self._execute(lambda database: database.get(_hash_key(key)))
        content = isinstance(entry, bytes) and _verify_checksum(entry[:4], entry[4:])
        return load(content) if content else None

    def put(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        content = save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        entry = _compute_checksum(content) + content
        self._execute(lambda database: database.set(_hash_key(key), entry))

    def close(self) -> None:
        if (database := vars(self).pop("_database", None)) is not None:
            database.close()

    def delete(self) -> None:
        """Close the store, and remove its directory."""
        ArrayStore.close(self)
        shutil.rmtree(self._directory, ignore_errors=True)

    @cached_property
    def _database(self) -> Any:
        from diskcache import core

        class BytesDisk(core.Disk):  # type: ignore[misc]
            def fetch(self, mode: int, *arguments: Any) -> Any:
                return None if mode == core.MODE_PICKLE else super().fetch(mode, *arguments)

        self._directory.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
        # SQLite's write-ahead log needs shared memory, which network file systems lack.
        pragmas = {"sqlite_journal_mode": "truncate", "sqlite_synchronous": 0}
        settings = self._settings | pragmas | {"sqlite_mmap_size": 0, "cull_limit": 0}
        return core.Cache(self._directory, disk=BytesDisk, **settings)

    def _execute(self, operation: Callable[[Any], Any], *, can_rebuild: bool = True) -> Any:
        from sqlite3 import Error

        from diskcache import Timeout

        try:
            return operation(self._database)
        except (Error, Timeout) as error:
            if can_rebuild and getattr(error, "sqlite_errorname", "") in _CORRUPTION_ERRORS:
                self.delete()
                return self._execute(operation, can_rebuild=False)
            raise OSError(errno.EIO, describe_error(error), str(self._directory)) from error


class FeatureCache(ArrayStore):
    """The shared LRU store, limited to ``EMOCNN_CACHE_GB``. I/O errors count as cache misses."""

    def __init__(self) -> None:
        super().__init__(get_cache_directory() / "features")
        value = os.environ.get(_SIZE_VARIABLE) or _DEFAULT_GIGABYTES
        try:
            self._max_bytes, self._used_bytes = float(value) * 1e9, 0
        except ValueError:
            raise UsageError(
                f"{_SIZE_VARIABLE} must be a number of gigabytes, not {value!r}"
            ) from None
        self._settings = {"eviction_policy": "least-recently-used", "size_limit": self._max_bytes}

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        with suppress(OSError):
            if self._max_bytes and (arrays := super().get(key)):
                self._used_bytes += sum(array.nbytes for array in arrays.values())
                return arrays
        return None

    def put(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        # A corpus larger than the cache must not evict its own first entries.
        used_bytes = self._used_bytes + sum(array.nbytes for array in arrays.values())
        if used_bytes < self._max_bytes:
            self._used_bytes = used_bytes
            with suppress(OSError):
                super().put(key, arrays)

    def close(self) -> None:
        """Evict entries over the size limit, unless this run has not used the cache."""
        if self._used_bytes:
            with suppress(OSError):
                self._execute(lambda database: database.cull())
        super().close()


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
