"""The store's own chain: its policy, its people, its key's id and its seals."""

import base64
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from wakelog.model import events as ev
from wakelog.model import secrets
from wakelog.model.rows import STORE_CHAIN, RunRow
from wakelog.model.values import Captured
from wakelog.storage.appender import Appender, Draft
from wakelog.storage.interfaces import Blobs, Journal, Storage
from wakelog.storage.keys import Key, load_key


class _Plain:
    """The chain's own payloads list run ids and hashes, which an auditor must be able to read."""

    def encrypts_everything(self) -> bool:
        return False

    def wants_encryption(self, json_text: bytes) -> tuple[bool, list[str]]:
        return False, []

    def key(self) -> Key:
        return load_key("(none)")

    def refresh(self) -> None: ...

    def record_key(self) -> None: ...


class Settings(Appender):
    def __init__(self, location: str, journal: Journal, blobs: Blobs) -> None:
        super().__init__(Storage(location, journal, blobs, _Plain()), STORE_CHAIN)
        self.store_id: str | None = None
        self.policy: dict[str, Any] = {}
        self.people: dict[str, tuple[str, ...]] = {}
        self.recorded_key: ev.KeyRecorded | None = None
        self.seals: list[ev.SealMade] = []
        self._key: Key | None = None
        self._lock = threading.RLock()

    def refresh(self) -> None:
        secrets.learn_from_environment()
        with self._lock:
            self.apply(self.follow(self.storage.journal.entries(STORE_CHAIN, self.head.seq)))

    def apply(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            match event:
                case ev.StoreCreated():
                    self.store_id = event.store
                case ev.PolicySet():
                    self.policy[event.key] = event.value
                case ev.PersonSet() if event.removed:
                    self.people.pop(event.name, None)
                case ev.PersonSet():
                    self.people[event.name] = event.roles
                case ev.KeyRecorded():
                    self.recorded_key = event
                case ev.SealMade():
                    self.seals.append(event)

    def record(self, decide: Callable[[], ev.Event | None], value: Captured | None = None) -> None:
        """Append what `decide` gives, once it has seen all that came before."""

        def drafts(row: RunRow | None) -> list[Draft]:
            first = [] if row else [Draft(ev.StoreCreated(store=os.urandom(16).hex()))]
            return [*first, self.draft(event, value)] if (event := decide()) else []

        with self._lock:
            self.amend(drafts)

    def encrypts_everything(self) -> bool:
        return bool(self.policy.get("encrypt"))

    def wants_encryption(self, json_text: bytes) -> tuple[bool, list[str]]:
        found = secrets.found_in(json_text)
        return bool(found) or self.encrypts_everything(), found

    def key(self) -> Key:
        expected = self.recorded_key.key if self.recorded_key else None
        if self._key is None or expected not in (None, self._key.id):
            self._key = load_key(expected)
        return self._key

    def record_key(self) -> None:
        if (key := self._key) and not self.recorded_key:
            event = ev.KeyRecorded(key=key.id, public=base64.b64encode(key.public).decode())
            self.record(lambda: None if self.recorded_key else event)
            self.key()  # another process may have recorded another
