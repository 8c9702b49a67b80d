"""A small batch as one plain statement, which the server runs in half the time of `append`.

It writes nothing unless all is as expected. The function then finds out what is the matter.
"""

import functools
from itertools import chain
from typing import Any

from wakelog.model.rows import ApprovalChange
from wakelog.storage.interfaces import Batch
from wakelog.storage.sql.rows import NOW, to_column
from wakelog.storage.sql.sharing import Fence

_MAX_ENTRIES = 4
_CLOSING = [ApprovalChange(None)]


def statement_for(batch: Batch, fence: Fence) -> tuple[str, list[Any]] | None:
    changes, closes = batch.changes, batch.approvals == _CLOSING
    is_small = len(batch.entries) <= _MAX_ENTRIES and not (batch.parts or batch.mentions)
    if not is_small or (batch.approvals and not closes) or (changes and batch.calls_for_worker):
        return None
    values = [batch.run_id, fence, *chain(*batch.entries), *map(to_column, changes.values())]
    if "owner" in changes:
        values.append(float(batch.lease_seconds) if changes["owner"] else None)
    return _statement(isinstance(fence, int), len(batch.entries), tuple(changes), closes), values


@functools.cache
def _statement(is_new: bool, entries: int, changed: tuple[str, ...], closes: bool) -> str:
    numbers = iter(range(3, 100))
    rows = (
        f"(?{next(numbers)}::bigint, " + ", ".join(f"?{next(numbers)}::bytea" for _ in "bhi") + ")"
        for _ in range(entries)
    )
    insert = f"""
        INSERT INTO events (position, body, hash, inline)
        SELECT (key << 32) + seq, body, hash, inline
        FROM run, (VALUES {", ".join(rows)}) entry (seq, body, hash, inline)
    """
    columns = {column: f"?{next(numbers)}" for column in changed}
    if "owner" in columns:
        columns["lease_until"] = f"{NOW} + ?{next(numbers)}::float8"
    if is_new:
        run = f"""
            INSERT INTO runs ({", ".join(columns)}) SELECT {", ".join(columns.values())}
            WHERE NOT EXISTS (
                SELECT FROM runs WHERE id = ?1 UNION ALL SELECT FROM tombstones WHERE id = ?1
                UNION ALL SELECT FROM mentions WHERE kind = 'setting' AND seq > ?2
            )
            RETURNING key
        """
    elif columns:
        assignments = ", ".join(map(" = ".join, columns.items()))
        run = f"UPDATE runs SET {assignments} WHERE id = ?1 AND owner = ?2 RETURNING key"
    else:
        run = "SELECT key FROM runs WHERE id = ?1 AND owner = ?2 FOR NO KEY UPDATE"
    close = """, closed AS (
        UPDATE approvals SET is_open = false WHERE is_open AND run = (SELECT key FROM run)
    )"""
    return f"WITH run AS ({run}){close * closes} {insert}"
