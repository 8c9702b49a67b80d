"""The store's settings. Each change is an event."""

from typing import Any

from wakelog.engine.operations import operator
from wakelog.model.errors import UsageError, did_you_mean
from wakelog.model.events import PolicySet
from wakelog.model.names import read_boolean
from wakelog.storage.settings import Settings

_DEFAULTS = {"encrypt": False}


class Policy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def all(self) -> dict[str, Any]:
        self._settings.refresh()
        return _DEFAULTS | self._settings.policy

    def set(self, key: str, value: bool | str) -> None:
        if key not in _DEFAULTS:
            hint = did_you_mean(str(key), _DEFAULTS) or f" There is: {', '.join(_DEFAULTS)}."
            raise UsageError(f'There is no policy "{key}".{hint}')
        event = PolicySet(key=key, value=read_boolean(value, key), by=operator())
        if event.value:  # a store must not promise encryption that it cannot deliver
            self._settings.refresh()
            self._settings.key()
            self._settings.record_key()
        self._settings.record(lambda: event)
