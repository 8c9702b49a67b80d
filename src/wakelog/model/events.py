"""The journal's events. This module is the stored format: see docs/storage.md before changing it.

An event holds names, digests and short readable text. The user's data is its `payload`, which the
event names by digest, so that the data can be dropped while the chain still verifies.
"""

from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from wakelog.model import clock
from wakelog.model.budget import Budget

Status: TypeAlias = Literal[
    "queued", "running", "interrupted", "waiting", "blocked", "succeeded", "failed", "cancelled"
]
OnEdit: TypeAlias = Literal["rerun", "keep", "block"]
Action: TypeAlias = Literal["retry", "keep", "result", "fail"]
CallKind: TypeAlias = Literal["step", "now", "sleep", "receive", "race", "child"]

FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")

MAX_TEXT_LENGTH = 2000


def clipped(text: str) -> str:
    """Text short enough for an event, which is kept for good. Payloads hold the full text."""
    return text if len(text) <= MAX_TEXT_LENGTH else text[: MAX_TEXT_LENGTH - 1] + "…"


class Event(msgspec.Struct, tag_field="type", kw_only=True, omit_defaults=True, gc=False):
    seq: int = 0  # given when the event joins the chain
    time: datetime = msgspec.field(
        default_factory=lambda: clock.now()
    )  # late, so tests can move it
    payload: str | None = None


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Which workflow a run executes, and where it was loaded from."""

    name: str
    module: str
    source: str | None = None  # FILE.py:NAME
    goal: str | None = None


class Difference(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The first place where the code and the record disagree."""

    why: str
    call: int | None = None
    # What the code asks for now, if `resolve --keep` could let the record answer it.
    arguments: str | None = None
    code: str | None = None


class RunCreated(Event, tag="run.created", kw_only=True):
    """Payload: the workflow's arguments."""

    run: str
    workflow: Origin
    seed: str
    budget: Budget | None = None
    parent: str | None = None
    forked_from: str | None = None
    # What a fork inherits that its copied events do not say; see `run.started`.
    retry: tuple[int, ...] = ()
    since: int | None = None


class RunStarted(Event, tag="run.started", kw_only=True):
    """A process took the run. Payload: the workflow's arguments, if they changed."""

    owner: str
    on_edit: OnEdit
    explicit: bool = False
    workflow: Origin | None = None  # if it changed
    budget: Budget | None = None  # if it changed
    retry: tuple[int, ...] = ()  # failed or blocked calls that get new attempts
    since: int | None = None  # a child's records count from this call of its parent


class RunInterrupted(Event, tag="run.interrupted", kw_only=True):
    """Written by whoever finds that the owner died."""

    owner: str


class RunWaiting(Event, tag="run.waiting", kw_only=True):
    """No branch can move, and the owner stays."""

    status: Status
    reason: str
    wake_at: datetime | None = None


class RunContinued(Event, tag="run.continued", kw_only=True):
    """The wait is over."""


class RunStopped(Event, tag="run.stopped", kw_only=True):
    """The owner let go. Payload: the result or the final exception."""

    status: Status
    reason: str
    wake_at: datetime | None = None
    executed: int = 0
    reused: int = 0
    usd: float = 0.0
    tokens: int = 0
    calls: int = 0
    bad_input: bool = False  # the final exception was a UsageError
    failed_calls: tuple[int, ...] = ()  # the failures that ended the run
    cleanup: tuple[int, ...] = ()  # steps completed by branches that had received one of them
    unused: tuple[int, ...] = ()  # recorded calls that the finished workflow did not make
    difference: Difference | None = None


class CancelRequested(Event, tag="cancel.requested", kw_only=True):
    by: str
    through_parent: bool = False


class SignalSent(Event, tag="signal.sent", kw_only=True):
    """Payload: the signal's value."""

    name: str
    by: str


class BranchNamed(Event, tag="branch.named", kw_only=True):
    """Payload: the text that `show` prints for the branch."""

    branch: str


class ValueDrawn(Event, tag="value.drawn", kw_only=True):
    """The answer to a `random`, `uuid` or `patched`."""

    branch: str
    key: str
    count: int
    value: bool | float | str


class CallsSuperseded(Event, tag="calls.superseded", kw_only=True):
    calls: tuple[int, ...]
    why: str
    join: str | None = None  # the address of the `parallel` whose mark this raises


class CallEvent(Event, kw_only=True):
    call: int


class CallStarted(CallEvent, tag="call.started", kw_only=True):
    """A call and its first attempt. Payload: its arguments."""

    branch: str
    ordinal: int
    kind: CallKind
    name: str
    arguments: str  # a digest that ignores dict and set order
    code: str = ""
    occurrence: int = 0  # how many equal calls came before
    until: datetime | None = None
    child: str | None = None
    since: int | None = None


class AttemptStarted(CallEvent, tag="attempt.started", kw_only=True):
    attempt: int
    code: str


class AttemptFailed(CallEvent, tag="attempt.failed", kw_only=True):
    """Payload: the exception, and the result if a check refused one."""

    attempt: int
    how: Literal["error", "timeout", "refused", "blocked"]
    error: str
    then: Literal["retry", "fail", "block"]
    retry_at: datetime | None = None


class CallSucceeded(CallEvent, tag="call.succeeded", kw_only=True):
    """Payload: the result."""

    signal: int | None = None  # the seq of the signal that a `receive` consumed


class CallCancelled(CallEvent, tag="call.cancelled", kw_only=True):
    """The workflow stopped waiting for the call."""


class CallResolved(CallEvent, tag="call.resolved", kw_only=True):
    """An operator's decision. Payload: the result or failure that the call now has, if new."""

    action: Action
    by: str
    note: str | None = None
    arguments: str | None = None
    code: str | None = None


class UsageReported(CallEvent, tag="usage.reported", kw_only=True):
    attempt: int
    usd: float = 0.0
    tokens: int = 0
    calls: int = 0  # steps of a child run


class ProgressEmitted(CallEvent, tag="progress.emitted", kw_only=True):
    attempt: int
    text: str


AnyEvent: TypeAlias = (
    RunCreated
    | RunStarted
    | RunInterrupted
    | RunWaiting
    | RunContinued
    | RunStopped
    | CancelRequested
    | SignalSent
    | BranchNamed
    | ValueDrawn
    | CallsSuperseded
    | CallStarted
    | AttemptStarted
    | AttemptFailed
    | CallSucceeded
    | CallCancelled
    | CallResolved
    | UsageReported
    | ProgressEmitted
)
