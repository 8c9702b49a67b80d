"""Blobs as files named by their content."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TextIO

from wakelog.model.errors import StorageError, UsageError


def sync_folder(folder: Path) -> None:
    """Make a new name in `folder` survive a power cut."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


class FileBlobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, data: bytes) -> str:
        name = sha256(data).hexdigest()
        path = self._path(name)
        try:
            if not path.exists():
                self._write(path, data)
            for folder in (path.parent, self._folder, self._folder.parent):
                sync_folder(folder)
        except OSError as error:
            raise StorageError(
                f"Cannot write a blob to {self._folder}: {error.strerror}. Fix that, then resume."
            ) from None
        return name

    def _write(self, path: Path, data: bytes) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        handle, draft = tempfile.mkstemp(prefix="new-", dir=self._folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def get(self, name: str) -> bytes:
        try:
            return self._path(name).read_bytes()
        except OSError as error:
            raise StorageError(
                f"Cannot read the blob {name} from {self._folder}: {error.strerror}."
            ) from None

    def _path(self, name: str) -> Path:
        if not (len(name) == 64 and name.isalnum()):
            raise StorageError(f"The store is damaged: {name!r} is not the name of a blob.")
        return self._folder / name[:2] / name


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` only once it is complete and synced."""
    draft = path.parent / f".{path.name}.{os.urandom(4).hex()}"
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
