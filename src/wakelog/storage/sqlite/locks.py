"""Keeping other processes aware that this one has the database open.

SQLite says so with POSIX locks, and a process loses those when any of its code closes the same
file: a step that searches or archives the project's folder, store and all, is enough. The next
process to leave would then delete the write-ahead log from under the run. Where there are locks
that belong to a handle, the two that mean "open" are held a second time with those.
"""

import contextlib
import os
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

# File suffix, first byte and length: see sqlite.org/walformat.html and the lock-byte page.
_OPEN_MARKS = (("", 0x40000002, 510), ("-shm", 128, 1))

_lock = threading.RLock()  # the garbage collector may unmark at any moment
_users = Counter[tuple[int, int]]()
_handles: dict[tuple[int, int], list[int]] = {}


def mark_open(path: Path) -> Callable[[], None]:
    """Call it once connected, and call the result just before disconnecting."""
    status = path.stat()
    file = status.st_dev, status.st_ino
    with _lock:
        if not _users[file]:
            _handles[file] = _take(path)
        _users[file] += 1

    def unmark() -> None:
        with _lock:  # only the last, since this too is a close of those files
            _users[file] -= 1
            for handle in [] if _users[file] else _handles.pop(file):
                os.close(handle)

    return unmark


def _take(path: Path) -> list[int]:
    handles: list[int] = []
    if sys.platform == "linux":
        import fcntl

        for suffix, start, length in _OPEN_MARKS:
            with contextlib.suppress(OSError):  # then SQLite's own locks have to do
                handles.append(os.open(f"{path}{suffix}", os.O_RDONLY))
                mark = struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(handles[-1], fcntl.F_OFD_SETLK, mark)
    return handles
