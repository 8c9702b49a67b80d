"""The wall clock. It dates events and sets deadlines; it never decides order or ownership."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def iso(moment: datetime | None) -> str | None:
    """A UTC time as JSON output spells it."""
    return moment.isoformat().replace("+00:00", "Z") if moment else None
