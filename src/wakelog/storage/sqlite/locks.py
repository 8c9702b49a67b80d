"""Keeping other processes aware that this one has the database open.

SQLite says so with POSIX locks, and a process loses those when any of its code closes the same
file: a step that searches or archives the project's folder, store and all, is enough. The next
process to leave would then delete the write-ahead log from under the run. Where there are locks
that belong to a handle, the two that mean "open" are held a second time with those.

Closing such a handle is a close of the file too, so it comes after that of every connection.
"""

import atexit
import contextlib
import os
import struct
import sys
import threading
from pathlib import Path

import apsw

from wakelog.storage.sqlite import database

if sys.platform == "linux":
    import fcntl

# File suffix, first byte and length: see sqlite.org/walformat.html and the lock-byte page.
_OPEN_MARKS = (("", 0x40000002, 510), ("-shm", 128, 1))


class _File:
    """A database, as all of this process has it open."""

    def __init__(self) -> None:
        self.users = 0
        self.marks: list[tuple[int, int, int]] = []  # handle, first byte and length
        self.is_inherited = False  # then the marks are a forked process's too, and must stay

    def mark(self, path: Path) -> None:
        if sys.platform == "linux" and not self.marks:
            self.is_inherited = False
            for suffix, start, length in _OPEN_MARKS:
                with contextlib.suppress(OSError):  # then SQLite's own locks have to do
                    handle = os.open(f"{path}{suffix}", os.O_RDONLY)
                    self.marks.append((handle, start, length))
                    fcntl.fcntl(handle, fcntl.F_OFD_SETLK, _range(fcntl.F_RDLCK, start, length))

    def hand_back(self) -> None:
        """Leave it to SQLite's locks again, so that the last process to close clears the log."""
        if sys.platform == "linux" and not self.is_inherited:
            for handle, start, length in self.marks:
                with contextlib.suppress(OSError):  # then the log stays, for the next to open it
                    fcntl.fcntl(handle, fcntl.F_SETLK, _range(fcntl.F_RDLCK, start, length))
                    fcntl.fcntl(handle, fcntl.F_OFD_SETLK, _range(fcntl.F_UNLCK, start, length))


_lock = threading.RLock()  # the garbage collector may close at any moment
_files: dict[tuple[int, int], _File] = {}


class Connections:
    """Connections to one database that are closed together."""

    def __init__(self, path: Path, file: _File | None = None) -> None:
        self._path = path
        self._open: list[apsw.Connection] = []
        with _lock:
            self._file = file or _file_at(path)
            self._file.users += 1

    def others(self) -> "Connections":
        return Connections(self._path, self._file)

    def add(self) -> apsw.Connection:
        self._open.append(database.connect(self._path))
        return self._open[-1]

    def mark_open(self) -> None:
        """Once one of them has read."""
        with _lock:
            self._file.mark(self._path)

    def close(self) -> None:
        with _lock:
            if self._file.users == 1:
                self._file.hand_back()
            while self._open:
                self._open.pop().close()
            self._file.users -= 1
            while self._file.marks and not self._file.users:
                os.close(self._file.marks.pop()[0])


def _file_at(path: Path) -> _File:
    status = path.stat()
    return _files.setdefault((status.st_dev, status.st_ino), _File())


def _range(kind: int, start: int, length: int) -> bytes:
    return struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)


@atexit.register
def _hand_all_back() -> None:
    """A store that is still open may be used until the interpreter itself closes it."""
    with _lock:
        for file in _files.values():
            file.hand_back()


def _before_fork() -> None:
    _lock.acquire()
    for file in _files.values():
        file.is_inherited = bool(file.marks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
