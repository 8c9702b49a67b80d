"""The embedded journal: SQLite in WAL mode, synced at every commit."""

import json
import threading
from collections import deque
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import apsw
import msgspec

from wakelog.model.chain import Entry, Head
from wakelog.model.errors import LeaseLost
from wakelog.model.rows import STORE_CHAIN, ApprovalRow, RunRow
from wakelog.storage import sqlite_database as database
from wakelog.storage.interfaces import Batch, Part

T = TypeVar("T")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NOW = "unixepoch('subsec')"
_KEY = "(SELECT key FROM runs WHERE id = ?)"

_SELECT_ROWS = f"SELECT {', '.join(RunRow._fields[:-1])}, lease_until - {_NOW} FROM runs"
_SELECT_EVENTS = """
    SELECT seq, body, hash, inline FROM runs JOIN events
    ON position > (key << 32) + ?2 AND position < (key + 1) << 32 WHERE id = ?1
"""
_SELECT_ENTRIES = f"{_SELECT_EVENTS} ORDER BY position LIMIT ?3"
_INSERT_EVENT = "INSERT INTO events VALUES ((? << 32) + ?, ?, ?, ?)"
# The fence, for 1 to 4 entries: nothing is inserted unless the writer still owns the run.
_INSERT_IF_OWNER = {
    count: f"""
        INSERT INTO events SELECT (key << 32) + column1, column2, column3, column4
        FROM runs, (VALUES {", ".join(["(?, ?, ?, ?)"] * count)}) WHERE id = ? AND owner = ?
    """
    for count in range(1, 5)
}
_OPEN_APPROVAL = "INSERT INTO approvals VALUES (?, ?, ?, ?, true)"
_CLOSE_APPROVALS = """
    UPDATE approvals SET is_open = false
    WHERE run = ?1 AND call BETWEEN coalesce(?2, 0) AND coalesce(?2, 1 << 62)
"""
_SELECT_HEADS = """
    SELECT id, seq, hash FROM runs JOIN events ON position = (
        SELECT max(position) FROM events WHERE position > key << 32 AND position < (key + 1) << 32
    )
    WHERE id <> ?
"""
_RENEW_IF_OWNER = f"UPDATE runs SET lease_until = {_NOW} + ? WHERE id = ? AND owner = ?"


class _Append:
    """An owner's batch on its way into a shared commit."""

    __slots__ = ("batch", "outcome", "owner")

    def __init__(self, batch: Batch, owner: str) -> None:
        self.batch = batch
        self.owner = owner
        self.outcome: bool | BaseException | None = None


class SqliteJournal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._write_lock, self._read_lock = threading.Lock(), threading.Lock()
        self._appends: deque[_Append] = deque()
        try:
            if not path.exists():
                database.create(path)
            self._writer = database.connect(path)
            try:
                database.migrate(self._writer, path)
                self._reader = database.connect(path)  # so that reads never wait for a sync
            except BaseException:
                self._writer.close()
                raise
        except apsw.Error as error:
            raise database.translate(error, path) from None

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def append_if_owner(self, batch: Batch, owner: str) -> bool:
        if not _needs_more(batch) and not self._appends and self._write_lock.acquire(False):
            try:  # alone, and one statement: the common case, which needs no BEGIN
                return _unwrap(self._transact(self._append_fenced, batch, owner, begin=False))
            finally:
                self._write_lock.release()
        append = _Append(batch, owner)
        self._appends.append(append)
        with self._write_lock:
            # Whoever gets the lock commits for every thread that queued behind the last sync.
            if append.outcome is None:
                group = []
                while self._appends:
                    group.append(self._appends.popleft())
                try:
                    outcomes = self._transact(self._append_group, group)
                except BaseException as error:
                    lost = database.translate(apsw.IOError("the commit was cut short"), self._path)
                    outcomes = [error if isinstance(error, Exception) else lost] * len(group)
                    raise
                finally:
                    for member, outcome in zip(group, outcomes, strict=True):
                        member.outcome = outcome
        return _unwrap(append.outcome)

    def _append_group(self, group: list[_Append]) -> list[bool | BaseException]:
        return [self._append_fenced(append.batch, append.owner) for append in group]

    def _append_fenced(self, batch: Batch, owner: str) -> bool | BaseException:
        writer, first = self._writer, batch.entries[: len(_INSERT_IF_OWNER)]
        try:
            writer.execute(_INSERT_IF_OWNER[len(first)], (*sum(first, ()), batch.run_id, owner))
        except apsw.ConstraintError:
            return False
        if not writer.changes():
            return LeaseLost(f"Another process has taken over run {batch.run_id}.")
        if _needs_more(batch):
            rest = msgspec.structs.replace(batch, entries=batch.entries[len(first) :])
            self._write(writer.last_insert_rowid() >> 32, rest)
        return True

    def append_locked(
        self, run_id: str, after_seq: int, decide: Callable[[RunRow | None, list[Entry]], Batch]
    ) -> None:
        def append() -> None:
            execute = self._writer.execute
            rows = execute(f"{_SELECT_ROWS} WHERE id = ?", (run_id,)).fetchall()
            later = execute(_SELECT_ENTRIES, (run_id, after_seq, -1)).fetchall()
            batch = decide(_run_row(rows[0]) if rows else None, list(map(Entry._make, later)))
            if batch.entries:
                self._write(execute(f"SELECT {_KEY}", (run_id,)).get, batch)

        with self._write_lock:
            self._transact(append)

    def renew_if_owner(self, run_id: str, owner: str, lease_seconds: float) -> bool:
        with self._write_lock:
            self._transact(self._writer.execute, _RENEW_IF_OWNER, (lease_seconds, run_id, owner))
            return self._writer.changes() == 1

    def _transact(self, work: Callable[..., T], *args: Any, begin: bool = True) -> T:
        """Without `begin`, `work` must be a single statement, which commits by itself."""
        writer = self._writer
        try:
            try:
                if not begin:
                    return work(*args)
                writer.execute("BEGIN IMMEDIATE")
                result = work(*args)
                writer.execute("COMMIT")
            except BaseException:
                if writer.in_transaction:
                    writer.execute("ROLLBACK")
                raise
        except apsw.Error as error:
            raise database.translate(error, self._path) from None
        return result

    def _write(self, key: int | None, batch: Batch) -> None:
        if batch.changes:
            key = self._write_row(key, batch)
        for change in batch.approvals:
            if change.id:
                self._writer.execute(_OPEN_APPROVAL, (change.id, key, change.call, change.seq))
            else:
                self._writer.execute(_CLOSE_APPROVALS, (key, change.call))
        if batch.parts:
            self._writer.executemany(
                "INSERT INTO parts VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
                [(key, *part) for part in batch.parts],
            )
        self._writer.executemany(_INSERT_EVENT, [(key, *entry) for entry in batch.entries])

    def _write_row(self, key: int | None, batch: Batch) -> int:
        columns, slots = list(batch.changes), ["?"] * len(batch.changes)
        values = [
            (value - _EPOCH) // _MICROSECOND if isinstance(value, datetime) else value
            for value in batch.changes.values()
        ]
        if "owner" in batch.changes:
            columns.append("lease_until")
            slots.append(f"{_NOW} + ?")
            values.append(batch.lease_seconds if batch.changes["owner"] else None)
        names, marks = ", ".join(columns), ", ".join(slots)
        if key is None:
            insert = f"INSERT INTO runs ({names}, id) VALUES ({marks}, ?)"
            self._writer.execute(insert, (*values, batch.run_id))
            return self._writer.last_insert_rowid()
        self._writer.execute(f"UPDATE runs SET ({names}) = ({marks}) WHERE key = ?", (*values, key))
        return key

    def _read(self, query: str, *values: Any) -> list[Any]:
        try:
            with self._read_lock:
                return self._reader.execute(query, values).fetchall()
        except apsw.Error as error:
            raise database.translate(error, self._path) from None
        except UnicodeDecodeError as error:
            raise database.translate(apsw.CorruptError(str(error)), self._path) from None

    def row(self, run_id: str) -> RunRow | None:
        rows = self._read(f"{_SELECT_ROWS} WHERE id = ?", run_id)
        return _run_row(rows[0]) if rows else None

    def rows(
        self,
        *,
        statuses: Collection[str] | None = None,
        parent: str | None = None,
        prefix: str | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        filters: dict[str, tuple[str, ...]] = {"id <> ?": (STORE_CHAIN,)}
        if statuses is not None:
            filters["status IN (SELECT value FROM json_each(?))"] = (json.dumps(list(statuses)),)
        if parent is not None:
            filters["parent = ?"] = (parent,)
        if prefix is not None:
            filters["id >= ? AND id < ?"] = (prefix, prefix + "\U0010ffff")
        query = f"{_SELECT_ROWS} WHERE {' AND '.join(filters)} ORDER BY key DESC LIMIT ?"
        values = [value for values in filters.values() for value in values]
        return list(map(_run_row, self._read(query, *values, -1 if limit is None else limit)))

    def entries(self, run_id: str, after_seq: int = 0, limit: int | None = None) -> list[Entry]:
        rows = self._read(_SELECT_ENTRIES, run_id, after_seq, -1 if limit is None else limit)
        return list(map(Entry._make, rows))

    def last_entry(self, run_id: str) -> Entry | None:
        rows = self._read(f"{_SELECT_EVENTS} ORDER BY position DESC LIMIT 1", run_id, 0)
        return Entry._make(rows[0]) if rows else None

    def part(self, run_id: str, digest: bytes) -> Part | None:
        query = f"SELECT digest, data, blob FROM parts WHERE run = {_KEY} AND digest = ?"
        rows = self._read(query, run_id, digest)
        return Part._make(rows[0]) if rows else None

    def part_digests(self, run_id: str) -> set[bytes]:
        return {
            row[0] for row in self._read(f"SELECT digest FROM parts WHERE run = {_KEY}", run_id)
        }

    def approvals(
        self, *, prefix: str | None = None, run_id: str | None = None, only_open: bool = False
    ) -> list[ApprovalRow]:
        filters: dict[str, tuple[str, ...]] = {"is_open" if only_open else "true": ()}
        if prefix is not None:
            filters["approvals.id >= ? AND approvals.id < ?"] = (prefix, prefix + "\U0010ffff")
        if run_id is not None:
            filters["runs.id = ?"] = (run_id,)
        query = f"""
            SELECT approvals.id, runs.id, call, seq, is_open FROM approvals JOIN runs ON key = run
            WHERE {" AND ".join(filters)} ORDER BY run, seq
        """
        return list(map(ApprovalRow._make, self._read(query, *sum(filters.values(), ()))))

    def heads(self) -> dict[str, Head]:
        return {id: Head(seq, hash) for id, seq, hash in self._read(_SELECT_HEADS, STORE_CHAIN)}

    def first_defect(self) -> str | None:
        if (verdict := self._read("PRAGMA integrity_check(1)")[0][0]) != "ok":
            return f"The database is damaged: {verdict}."
        for table in ("events", "parts", "approvals"):
            if self._read(f"SELECT 1 FROM {table} WHERE run NOT IN (SELECT key FROM runs) LIMIT 1"):
                return f"The table {table} has rows of a run that is no longer in the store."
        return None


def _unwrap(outcome: bool | BaseException | None) -> bool:
    if isinstance(outcome, BaseException):
        raise outcome
    return bool(outcome)


def _needs_more(batch: Batch) -> bool:
    return bool(
        batch.changes
        or batch.parts
        or batch.approvals
        or len(batch.entries) > len(_INSERT_IF_OWNER)
    )


def _run_row(values: tuple[Any, ...]) -> RunRow:
    return RunRow._make(
        _EPOCH + value * _MICROSECOND if name.endswith("_at") and value is not None else value
        for name, value in zip(RunRow._fields, values, strict=True)
    )
