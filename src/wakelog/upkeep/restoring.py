"""Restoring a backup, for real or as a drill."""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from wakelog.engine.journal.operator import operator
from wakelog.evidence.verify import Verification, verify_store
from wakelog.model import events as ev
from wakelog.model.errors import Conflict, KeyUnavailable, StorageError, Tampered, needs_extra
from wakelog.storage import location
from wakelog.storage.appender import Appender
from wakelog.storage.files import FileBlobs, sync_folder, write_synced
from wakelog.storage.interfaces import Access, Blobs
from wakelog.storage.settings import Settings
from wakelog.upkeep import backup_layout as layout
from wakelog.upkeep import dormancy


@dataclass(frozen=True)
class Restored:
    """What a restore made, and what it could not."""

    backup: str
    location: str
    made_at: datetime
    lost: list[str]  # blobs that a partial restore left out
    key: str | None  # the id of the key that the store uses
    key_problem: str | None  # why that key, or one that it replaced, is not at hand


@dataclass
class Drill:
    """What a trial restore of a backup found."""

    backup: str
    problem: str | None = None
    seconds: float = 0.0
    runs: int = 0
    events: int = 0
    files: int = 0
    key: str | None = None
    key_problem: str | None = None
    recorded: bool = False  # in the chain of the store that the backup is of

    @property
    def ok(self) -> bool:
        return self.problem is None


def restore(given: Path | str, to: Path | str, partial: bool, moved: bool) -> Restored:
    backup = layout.choose(given)
    try:
        manifest = backup.manifest()
        if isinstance(to, Path):
            lost = _unpack(backup, to, partial, moved)
        else:
            lost = _upload(backup, to, partial, moved)
    except Tampered as error:
        raise Tampered(f"The backup {backup} cannot be restored. {error}") from None
    with _opened(to) as settings:
        settings.record(lambda: ev.StoreRestored(backup=str(backup), by=operator()))
        key_problem = _key_problem(settings)
    place = settings.storage.location
    return Restored(str(backup), place, manifest.made_at, lost, manifest.key, key_problem)


def _fetch_database(backup: layout.StoredBackup, folder: str, moved: bool) -> Path:
    (copy := Path(folder, location.DATABASE_NAME)).touch(mode=0o600)
    with copy.open("wb") as target:
        write_synced(backup.read(copy.name), target)
    # Before it is in place, so that a kill leaves no store that is too trusting.
    with _opened(Path(folder)) as settings:
        settings.record(dormancy.activation if moved else ev.StoreDormant)
        if not moved:
            settings.storage.journal.atomically(lambda: _revoke_tokens_and_mark_runs(settings))
    return copy


def _revoke_tokens_and_mark_runs(settings: Settings) -> None:
    """Revoke every token, and mark every run that could go on as restored.

    After the backup was made, any token may have been revoked, and any run may have gone on. Even
    one that had succeeded may have been resumed after an edit.
    """
    settings.refresh()
    by = operator()
    for digest in list(settings.tokens):
        settings.record(functools.partial(ev.TokenRevoked, digest=digest, by=by))
    for row in settings.storage.journal.rows():
        is_thread = (row.workflow, row.module) == ("langgraph", "langgraph")
        goes_by_parent = row.parent and row.status == "succeeded"
        if not (row.pruned or is_thread or goes_by_parent):
            Appender.at_end(settings.storage, row.id).append(ev.RunRestored())


def _copy_blobs(backup: layout.StoredBackup, target: Blobs, partial: bool) -> list[str]:
    """Copy a backup's blobs, and list those that are lost."""
    lost = []
    for name in backup.blobs():
        try:
            layout.copy_blob(name, backup.destination.blobs, target)
        except Tampered as error:
            if not partial:
                raise Tampered(f"{error} With --partial, a restore goes on without it.") from None
            lost.append(name)
    return lost


def _unpack(backup: layout.StoredBackup, to: Path, partial: bool, moved: bool) -> list[str]:
    """Restore into a folder. The database comes last, so that half a store is never opened."""
    taken = Conflict(f"{to} is not empty, and a restore never overwrites. Name a new folder.")
    try:
        if to.exists() and not location.is_vacant(to):
            raise taken
        location.prepare(to, create=True)
        with tempfile.TemporaryDirectory(
            prefix=f"{location.DATABASE_NAME}-new-", dir=to
        ) as staging:
            copy, blobs = _fetch_database(backup, staging, moved), Path(staging, "blobs")
            lost = _copy_blobs(backup, FileBlobs(blobs), partial)
            if (to / copy.name).exists():
                raise taken
            if blobs.exists():
                blobs.rename(to / "blobs")
                sync_folder(to)
            os.link(copy, to / copy.name)
        sync_folder(to)
    except OSError as error:
        raise StorageError(f"Cannot restore to {to}: {error.strerror}.") from None
    return lost


def _upload(backup: layout.StoredBackup, url: str, partial: bool, moved: bool) -> list[str]:
    with needs_extra("postgres"):
        from wakelog.storage.postgres.opening import create_from
    try:
        with tempfile.TemporaryDirectory(prefix="wakelog-restore-") as staging:
            copy, blobs = _fetch_database(backup, staging, moved), location.blobs_setting()
            return create_from(copy, url, blobs, lambda kept: _copy_blobs(backup, kept, partial))
    except OSError as error:
        folder = tempfile.gettempdir()
        raise StorageError(f"Cannot unpack the backup in {folder}: {error.strerror}.") from None


@contextlib.contextmanager
def _opened(place: Path | str) -> Iterator[Settings]:
    storage, settings = location.open_storage(place, Access())
    with contextlib.closing(storage.journal):
        yield settings


def _key_problem(settings: Settings) -> str | None:
    try:
        settings.require_every_key()
    except KeyUnavailable as error:
        return str(error)
    return None


def drill(given: Path | str, original: Settings | None) -> Drill:
    backup, began = layout.choose(given), time.monotonic()
    result, store_id = Drill(str(backup)), None
    scratch = Path(tempfile.mkdtemp(prefix="wakelog-drill-"))
    try:
        manifest = backup.manifest()
        store_id, result.key = manifest.store, manifest.key
        _unpack(backup, scratch, partial=False, moved=True)
        with _opened(scratch) as settings:
            result.key_problem = _key_problem(settings)
            found = verify_store(settings.storage, None)
            if found.unread_runs and settings.missing_keys() != settings.lost_keys():
                found.problem = found.problem or result.key_problem
    except (Tampered, KeyUnavailable) as error:
        found = Verification(str(error))
    finally:
        result.seconds = round(time.monotonic() - began, 3)
        shutil.rmtree(scratch)
    result.runs, result.events, result.files = found.runs, found.events, found.files
    result.problem = found.problem and f"The backup {backup} fails the drill. {found.problem}"
    if (
        original
        and not original.storage.journal.is_read_only
        and store_id in (None, original.identity())
    ):
        event = ev.BackupDrilled(
            backup=str(backup), by=operator(), seconds=result.seconds, problem=result.problem
        )
        original.record(lambda: event)
        result.recorded = True
    return result
