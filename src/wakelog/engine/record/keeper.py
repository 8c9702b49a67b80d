"""The thread that looks after a store's live runs, however busy their event loops are."""

import contextlib
import threading

from wakelog.engine.record.recorder import Recorder
from wakelog.model.errors import StorageError
from wakelog.storage.interfaces import Vault

_TICK_SECONDS = 0.04


class Keeper:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._recorders: set[Recorder] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()

    def add(self, recorder: Recorder) -> None:
        with self._lock:
            self._recorders.add(recorder)
            if self._thread is None or not self._thread.is_alive():  # a fork has no threads
                self._thread = threading.Thread(target=self._keep, name="wakelog", daemon=True)
                self._thread.start()

    def remove(self, recorder: Recorder) -> None:
        with self._lock:
            self._recorders.discard(recorder)

    def close(self) -> None:
        self._closed.set()

    def _keep(self) -> None:
        while True:
            closed = self._closed.wait(_TICK_SECONDS)
            with self._lock:
                recorders = list(self._recorders)
                if not recorders:
                    self._thread = None
                    return
            with contextlib.suppress(StorageError):  # the runs will meet it themselves
                self._vault.refresh()
            for recorder in recorders:
                if closed:
                    self.remove(recorder)
                    recorder.fail_as_closed()
                else:
                    recorder.tick()
