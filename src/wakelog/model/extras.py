"""Saying which optional extra is missing."""

import contextlib
from collections.abc import Iterator

from wakelog.model.errors import UsageError


class MissingExtra(UsageError, ImportError):
    pass


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"{error}. This needs wakelog's extra {extra}: pip install 'PATH/TO/wakelog[{extra}]'"
        ) from None
