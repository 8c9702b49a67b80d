"""What the engine needs from storage. A back end raises StorageError for any failure of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec

from wakelog.model.chain import Entry, Head
from wakelog.model.rows import ApprovalChange, ApprovalRow, RunRow

if TYPE_CHECKING:
    from wakelog.storage.keys import Key


class Part(NamedTuple):
    """A shared piece of a run's payloads, held either here or in a blob."""

    digest: bytes
    data: bytes | None
    blob: str | None


class Batch(msgspec.Struct):
    """One run's share of a commit: it is stored and synced whole, or not at all."""

    run_id: str
    entries: Sequence[Entry]
    parts: Sequence[Part]
    changes: dict[str, Any]  # columns of the run's row; the first batch creates it
    lease_seconds: float  # for the owner that `changes` names, if it names one
    approvals: Sequence[ApprovalChange] = ()


class Journal(Protocol):
    def append_if_owner(self, batch: Batch, owner: str) -> bool:
        """Commit `batch`, or return False if someone else has appended at its first position.

        Raises LeaseLost unless `owner` still owns the run.
        """

    def append_locked(
        self, run_id: str, after_seq: int, decide: Callable[[RunRow | None, list[Entry]], Batch]
    ) -> None:
        """Lock the run, show `decide` its row and later entries, and commit the batch it returns.

        This is how a run is created, claimed, and written to by anyone but its owner.
        """

    def renew_if_owner(self, run_id: str, owner: str, lease_seconds: float) -> bool:
        """Extend the lease from now, by the database's clock."""

    def row(self, run_id: str) -> RunRow | None: ...

    def rows(
        self,
        *,
        statuses: Collection[str] | None = None,
        parent: str | None = None,
        prefix: str | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        """Matching runs, newest first."""

    def entries(self, run_id: str, after_seq: int = 0, limit: int | None = None) -> list[Entry]: ...

    def last_entry(self, run_id: str) -> Entry | None: ...

    def part(self, run_id: str, digest: bytes) -> Part | None: ...

    def part_digests(self, run_id: str) -> set[bytes]: ...

    def approvals(
        self, *, prefix: str | None = None, run_id: str | None = None, only_open: bool = False
    ) -> list[ApprovalRow]:
        """Approval requests, oldest run first."""

    def heads(self) -> dict[str, Head]:
        """The last event of every run, all as of one moment."""

    def first_defect(self) -> str | None:
        """What is wrong below the level of chains: broken pages, or rows that belong to no run."""

    def close(self) -> None: ...


class Blobs(Protocol):
    def put(self, data: bytes) -> str:
        """Store `data` durably and return its name, the hex SHA-256 of `data`."""

    def get(self, name: str) -> bytes: ...


class Vault(Protocol):
    """What decides which payloads are encrypted, and with what."""

    def encrypts_everything(self) -> bool:
        """Whether the `encrypt` policy is on."""

    def wants_encryption(self, json_text: bytes) -> tuple[bool, list[str]]:
        """Whether to encrypt a value, and the secrets that it holds."""

    def key(self) -> "Key":
        """Raises KeyUnavailable."""

    def refresh(self) -> None:
        """Catch up with the store's policy and the environment's secrets."""

    def record_key(self) -> None:
        """If a key has been used, make sure that the store knows its id. Not under a run's lock."""


class Storage(NamedTuple):
    location: str
    journal: Journal
    blobs: Blobs
    vault: Vault
