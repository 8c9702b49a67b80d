"""Checking a store: its chains, its payloads, its derived rows, and a seal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wakelog.evidence.seals import Seal, sealed_heads
from wakelog.model import events as ev
from wakelog.model import parts
from wakelog.model.chain import Entry
from wakelog.model.errors import KeyUnavailable, StorageError, Tampered
from wakelog.model.rows import STORE_CHAIN, ApprovalRow, RunRow, approval_changes, row_changes
from wakelog.storage.appender import Appender
from wakelog.storage.interfaces import Storage
from wakelog.storage.settings import Settings

_UNSET_COLUMNS: dict[str, Any] = dict.fromkeys(RunRow._fields[1:-1]) | dict.fromkeys(
    ("executed", "reused", "usd", "tokens", "calls"), 0
)


@dataclass
class Verification:
    """What was checked, and the first thing found wrong."""

    problem: str | None = None
    runs: int = 0
    events: int = 0
    sealed_runs: int | None = None
    unread_payloads: int = 0  # of a bundle: encrypted, and covered by its signature alone
    public_key: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


def verify_store(storage: Storage, seal: Seal | None) -> Verification:
    result, journal = Verification(), storage.journal
    try:
        if defect := journal.first_defect():
            raise Tampered(defect)
        settings = Settings(storage.location, journal, storage.blobs)  # read afresh
        if journal.row(STORE_CHAIN):
            check_run(settings.storage, STORE_CHAIN)
        settings.refresh()
        for row in reversed(journal.rows()):
            result.events += check_run(storage._replace(vault=settings), row.id)
            result.runs += 1
        if seal:
            _check_seal(settings, seal)
            result.public_key = seal.public_key
            result.sealed_runs = len(sealed_heads(settings, seal.head.seq))
        _check_heads(settings)
    except KeyUnavailable:
        raise
    except (StorageError, Tampered) as error:
        result.problem = str(error)
    return result


def check_run(storage: Storage, run_id: str) -> int:
    """Raise at the first thing wrong with one chain. Gives the number of its events."""
    reader, journal = Appender(storage, run_id), storage.journal
    entries: list[Entry] = []
    events: list[ev.Event] = []
    row = requests = None
    while True:  # until nothing that changes the rows was written while they were read
        later = journal.entries(run_id, reader.head.seq)
        news = reader.follow(later)
        entries += later
        events += news
        if row and not (row_changes(news) or approval_changes(news)):
            break
        row, requests = journal.row(run_id), journal.approvals(run_id=run_id)
        if row is None:
            raise Tampered(f"Run {run_id} cannot be found by its id.")
    check_beginning(run_id, events)
    _check_payloads(reader, entries, events)
    derived = _UNSET_COLUMNS | row_changes(events)
    for column, value in derived.items():
        if getattr(row, column) != value:
            raise Tampered(
                f"The row of run {run_id} has {column} = {getattr(row, column)!r}, "
                f"but its journal says {value!r}."
            )
    if requests != list(_approval_rows(run_id, events)):
        raise Tampered(f"The index of approvals does not match the journal of run {run_id}.")
    return len(events)


def check_beginning(run_id: str, events: Sequence[ev.Event]) -> None:
    first = events[0] if events else None
    named = STORE_CHAIN if isinstance(first, ev.StoreCreated) else getattr(first, "run", None)
    if named != run_id:
        raise Tampered(f"The journal of run {run_id} does not begin with that run's creation.")


def _check_payloads(reader: Appender, entries: list[Entry], events: list[ev.Event]) -> None:
    payloads, needed = reader.payloads, set[bytes]()
    for entry, event in zip(entries, events, strict=True):
        try:
            if event.payload:
                needed.update(parts.references(payloads.opened(entry.inline, event.payload)))
            elif entry.inline is not None:
                raise Tampered(f"Event {entry.seq} of run {reader.run_id} has a stray payload.")
        except KeyUnavailable:
            raise
        except StorageError as error:
            raise Tampered(f"At event {entry.seq}: {error}") from None
    pending = [*needed, *(reader.storage.journal.part_digests(reader.run_id) - needed)]
    needed.update(pending)
    for digest in pending:
        text = payloads.opened(payloads.stored_part(digest), digest.hex())
        fresh = set(parts.references(text)) - needed
        needed |= fresh
        pending += fresh


def _approval_rows(run_id: str, events: list[ev.Event]) -> Iterator[ApprovalRow]:
    requests, still_open = [], dict[int | None, str]()
    for change in approval_changes(events):
        if change.id:
            requests.append(change)
            still_open[change.call] = change.id
        elif change.call is None:
            still_open.clear()
        else:
            still_open.pop(change.call, None)
    for call, id, seq in requests:
        yield ApprovalRow(id or "", run_id, call or 0, seq, still_open.get(call) == id)


def _check_seal(settings: Settings, seal: Seal) -> None:
    if settings.store_id != seal.store:
        raise Tampered(
            "The seal was made for another store, or this store's own chain has been replaced."
        )
    found = settings.storage.journal.entries(STORE_CHAIN, seal.head.seq - 1, limit=1)
    if not found or found[0].hash != seal.head.hash:
        how = "has been rewritten" if found else "ends before the seal, so it was cut or is older"
        raise Tampered(f"The store's own chain {how}.")
    if not settings.recorded_key or settings.recorded_key.public != seal.public_key:
        raise Tampered("The seal was not signed with this store's key.")


def _check_heads(settings: Settings) -> None:
    """Every seal in the chain, so that a later one cannot paper over an earlier."""
    journal = settings.storage.journal
    for event in settings.seals:
        for run_id, seq, hash in settings.payloads.read(event.payload):
            found = journal.entries(run_id, seq - 1, limit=1)
            if found and found[0].hash.hex() == hash:
                continue
            if found:
                raise Tampered(
                    f"The journal of run {run_id} has been rewritten since it was sealed."
                )
            if journal.row(run_id):
                raise Tampered(f"Run {run_id} was sealed at event {seq}, but now ends before it.")
            raise Tampered(f"Run {run_id} was sealed, but is no longer in the store.")
