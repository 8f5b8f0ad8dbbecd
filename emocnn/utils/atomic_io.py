"""Atomic file writes that preserve the mode and owner of the file they replace."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

type PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

_MAX_NAME_BYTES = 255


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` if the block succeeds.

    Missing parent directories are created. A pipe or a device is yielded as it is.

    Raises:
        PermissionError: If ``path`` is a read-only file.
    """
    if is_device(path):
        with label_os_errors(path):
            yield path
        return
    real_path = Path(os.path.realpath(path))
    temporary_path = _make_temporary_path(real_path.parent)
    with label_os_errors(path, temporary_path, real_path, *real_path.parents):
        old_status = stat_writable_file(real_path)
        real_path.parent.mkdir(parents=True, exist_ok=True)
        os.close(_create_file(temporary_path, old_status))
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(temporary_path, old_status)  # Some writers recreate the file.
            temporary_path.replace(real_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def open_text_writer(path: Path | int) -> TextIO:
    """Open a new file, device or descriptor to write UTF-8, escaping lone surrogates."""
    # Mode "w" would truncate a file that the shell has redirected /dev/stdout to.
    return open(path, "a", encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def write_text_atomically(path: Path) -> Iterator[TextIO]:
    """Yield a text file that replaces ``path`` if the block succeeds."""
    with write_atomically(path) as temporary_path, open_text_writer(temporary_path) as file:
        yield file


@contextmanager
def stream_text(
    path: Path, convert: Callable[[BinaryIO, BinaryIO], None] | None = None
) -> Iterator[TextIO]:
    """Write text atomically, exposing the incomplete output at ``get_partial_path(path)``.

    The partial file remains if the block fails. The caller must validate both paths.

    Args:
        convert: Called as ``convert(complete_text, destination)`` in place of a plain copy.
    """
    if is_device(path):
        with write_text_atomically(path) as file:
            yield file
        return
    partial_path = get_partial_path(path)
    with label_os_errors(path):
        stat_writable_file(path)
        descriptor = recreate_file(partial_path, path)
        with open_text_writer(descriptor) as file:
            yield file
            file.flush()
            with (
                write_atomically(path) as temporary_path,
                open(descriptor, "rb", closefd=False) as source,
                temporary_path.open("wb") as destination,
            ):
                source.seek(0)
                (convert or shutil.copyfileobj)(source, destination)
            written_status = os.fstat(descriptor)
        with suppress(FileNotFoundError):
            if os.path.samestat(written_status, partial_path.stat()):
                partial_path.unlink()


def recreate_file(path: Path, permissions_path: Path) -> int:
    """Return the descriptor of a new, empty ``path``, with any mode of ``permissions_path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    status = permissions_path.stat() if os.path.isfile(permissions_path) else None
    while True:
        # A concurrent run keeps writing to its unlinked file, so rows never interleave.
        path.unlink(missing_ok=True)
        with suppress(FileExistsError):
            return _create_file(path, status)


def get_partial_path(path: Path) -> Path:
    """Return the path at which ``stream_text`` exposes the incomplete output for ``path``."""
    return path if is_device(path) else path.with_name(path.name + PARTIAL_SUFFIX)


@contextmanager
def label_os_errors(path: PathLike, *aliases: Path) -> Iterator[None]:
    """Set an ``OSError``'s filename to ``path`` if it is unset or one of ``aliases``."""
    try:
        yield
    except OSError as error:
        if error.filename is None or str(error.filename) in map(str, aliases):
            error.filename, error.filename2 = str(path), None
        raise


def is_device(path: Path) -> bool:
    """Return whether ``path`` is a standard stream, or exists and is not a regular file."""
    # Standard output counts even if the shell has redirected it to a regular file.
    if path.as_posix().startswith(("/dev/std", "/dev/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def get_change_time(status: os.stat_result) -> int | None:
    """Return the ctime in ns, or None on Windows, where ``st_ctime`` is the creation time."""
    return None if sys.platform == "win32" else status.st_ctime_ns


def stat_writable_file(path: Path) -> os.stat_result | None:
    """Return the status of ``path``, or None if it does not exist.

    Raises:
        OSError: If the file is not writable. A read-only mode applies to root too.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not status.st_mode & stat.S_IWUSR:
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    os.close(os.open(path, os.O_WRONLY))
    return status


def probe_write(real_path: Path) -> None:
    """Raise ``OSError`` if no file can be created at ``real_path``, which has no symlinks."""
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in real_path.parts):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    probe_path = _make_temporary_path(next(filter(os.path.exists, real_path.parents)))
    try:
        probe_path.write_bytes(b"\0")  # An empty file fits on a full disk.
    finally:
        with suppress(OSError):
            probe_path.unlink()


def _make_temporary_path(directory: Path) -> Path:
    return directory / f".emocnn-{os.urandom(6).hex()}.part"


def _create_file(path: Path, old_status: os.stat_result | None) -> int:
    """Return the descriptor of a new file whose mode is never wider than ``old_status``."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, 0o600 if old_status else 0o666)
    _copy_permissions(path, old_status)
    return descriptor


def _copy_permissions(path: Path, status: os.stat_result | None) -> None:
    if status is None:
        return
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # Only root can change the owner.
                os.chown(path, owner, group)
    with suppress(OSError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(status.st_mode))
