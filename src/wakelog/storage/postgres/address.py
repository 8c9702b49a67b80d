"""A postgresql:// URL, read without ever repeating its password."""

import contextlib
import re
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from wakelog.model import secrets
from wakelog.model.errors import UsageError
from wakelog.model.names import without_password

# So that a server which vanishes without a word is noticed in seconds.
_DEFAULTS = {
    "fallback_application_name": "wakelog",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}
_SCHEMA = re.compile(r"(?<=[?&])schema=([^&]*)&?")


class Address(NamedTuple):
    shown: str
    schema: str
    options: dict[str, Any]

    def __repr__(self) -> str:
        return self.shown


def read_address(url: str) -> Address:
    schema = found[1] if (found := _SCHEMA.search(url)) else "wakelog"
    options = None
    with contextlib.suppress(psycopg.Error, UnicodeError):  # whose message quotes the URL
        options = conninfo_to_dict(_SCHEMA.sub("", url).rstrip("?&"))
    # A password with a bare @ or / spills into these, and from there into the server's errors.
    spilled = "".join(str((options or {}).get(key, "")) for key in ("host", "dbname"))
    if options is None or "@" in spilled or re.search(r"[^\d,]", str(options.get("port", ""))):
        raise UsageError(
            "The store's URL is malformed. It reads postgresql://USER@HOST:PORT/DATABASE. A "
            "password follows USER after a colon, with any of @ / ? % & or a space "
            "percent-encoded. After a ? come only schema= and libpq's options."
        )
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
        raise UsageError("The store's schema is a name of lowercase letters, digits and _.")
    if len(password := str(options.get("password", ""))) >= secrets.MIN_AMBIENT_LENGTH:
        secrets.learn([password])
    return Address(without_password(url), schema, _DEFAULTS | options | {"client_encoding": "UTF8"})
