"""The local row for a run that lives on another platform."""

from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

from wakelog.model import clock
from wakelog.model.errors import NotFound
from wakelog.model.retention import Period

Reported: TypeAlias = Literal["running", "paused", "succeeded", "failed", "cancelled"]


class Tracked(NamedTuple):
    platform: str
    instance_id: str
    owner: str
    status: Reported | Literal["forgotten"]  # the platform no longer knows it
    # How long the row outlives that outcome: seconds, "forever", or None to follow the policy.
    success_retention: Period | None
    error_retention: Period | None
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None = None
    poll_at: datetime | None = None
    polls: int = 0  # since the last report
    poll_error: str | None = None

    def as_json(self) -> dict[str, Any]:
        fields = self._asdict().items()
        return {k: clock.iso(v) if isinstance(v, datetime) else v for k, v in fields}


def not_tracked(platform: str, instance_id: str) -> NotFound:
    return NotFound(f'"{instance_id}" of {platform} is not tracked, or has expired.')
