"""Keeping up a claim that lapses if its process dies."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from wakelog.model.errors import WakelogError

LAPSE_SECONDS = 60.0


@contextlib.contextmanager
def renewing(renew: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def keep() -> None:
        while not done.wait(LAPSE_SECONDS / 4):
            with contextlib.suppress(WakelogError):  # the work itself will meet the consequence
                renew()

    renewer = threading.Thread(target=keep, name="wakelog-renewal", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
