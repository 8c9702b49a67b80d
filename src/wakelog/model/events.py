"""The journal's events. This module is the stored format: see docs/storage.md before changing it.

An event holds names, digests and short readable text. The user's data is its `payload`, which the
event names by digest, so that the data can be dropped while the chain still verifies.
"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import msgspec

from wakelog.model import clock, secrets
from wakelog.model.budget import Budget, Spent

if not TYPE_CHECKING:
    datetime = clock.unfrozen(datetime)  # the only one that msgspec reads

Status: TypeAlias = Literal[
    "queued", "running", "interrupted", "waiting", "blocked", "succeeded", "failed", "cancelled"
]
OnEdit: TypeAlias = Literal["rerun", "keep", "block"]
Action: TypeAlias = Literal["retry", "keep", "result", "fail"]
CallKind: TypeAlias = Literal[
    "step", "now", "sleep", "receive", "race", "child", "approval", "latest", "publish"
]
Identified: TypeAlias = Literal["os-user", "caller", "token"]
Right: TypeAlias = Literal["view", "read", "approve", "operate", "track", "admin"]
How: TypeAlias = Literal["error", "timeout", "refused", "blocked", "interrupted", "withheld"]
WarningKind: TypeAlias = Literal["io", "unreadable", "unawaited", "unpriced", "estimated"]
Api: TypeAlias = Literal["chat", "responses", "messages", "gemini", "embeddings", "completions"]
RequestsMode: TypeAlias = Literal["reuse", "record", "usage", "off"]
RequestOutcome: TypeAlias = Literal["ok", "error", "dropped"]  # "dropped": by its caller
EvidenceKind: TypeAlias = Literal["trace", "report"]
DataClass: TypeAlias = Literal["trace", "report", "payloads", "audit"]
Schedule: TypeAlias = dict[DataClass, datetime]  # a class that is left out never expires

FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")
UNFINISHED: tuple[Status, ...] = ("queued", "running", "interrupted", "waiting", "blocked")

# By the digest of each section of a step's code: the name and the digest of each of its parts.
Sections: TypeAlias = dict[str, dict[str, str]]

RULE = 2  # the number of the rule by which new runs digest arguments
MAX_TEXT_LENGTH = 2000
BEFORE_RESTART = "restart"  # as the `arguments` of a difference that `restart.allowed` settles
# As a stop's `wake_at`: its worker could not replay it, and any other is to try at once.
FOR_OTHER_CODE = datetime(1970, 1, 1, tzinfo=UTC)


def clipped(text: str) -> str:
    """Mask and shorten text for an event, which is kept for good. Payloads hold text whole."""
    text = secrets.mask(text)
    return text if len(text) <= MAX_TEXT_LENGTH else text[: MAX_TEXT_LENGTH - 1] + "…"


class Event(msgspec.Struct, tag_field="type", kw_only=True, omit_defaults=True, gc=False):
    """One fact in a run's chain, or in the store's own."""

    seq: int = 0  # given when the event joins the chain
    time: datetime = msgspec.field(default_factory=lambda: clock.now())  # tests replace `clock.now`
    payload: str | None = None

    # Whether its payload is stored as one part, so that it can outlast the run's other payloads or
    # be written from any thread.
    is_one_piece: ClassVar[bool] = False


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Which workflow a run executes, and where it was loaded from."""

    name: str
    module: str
    source: str | None = None  # FILE.py:NAME
    goal: str | None = None
    retention: dict[str, float | Literal["forever"]] = {}
    receiver: str | None = None  # for a method, the digest of its object's data


class Difference(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The first place where the code and the record disagree."""

    why: str
    call: int | None = None
    # What the code asks for now, if `resolve --keep` could let the record answer it.
    arguments: str | None = None
    code: str | None = None


class Repeat(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The earlier `once` call that a withheld one might repeat."""

    call: int
    run: str | None = None  # if it is in another run of the family
    same_place: bool = False
    same_step: bool = False
    same_arguments: bool = False


class CacheSource(msgspec.Struct, frozen=True, gc=False):
    """The call that computed a cached result."""

    run: str
    call: int


class RunCreated(Event, tag="run.created", kw_only=True):
    """The run exists. Payload: the workflow's arguments."""

    run: str
    workflow: Origin
    seed: str
    budget: Budget | None = None
    parent: str | None = None
    covered: bool = False  # a child under its parent's grant or `unchanged` block
    forked_from: str | None = None
    # What a fork inherits that its copied events do not say; see `run.started`.
    retry: tuple[int, ...] = ()
    since: int | None = None
    queue: str | None = None  # if it was left for a worker
    priority: int = 0
    by: str | None = None
    rule: int = 1
    key: str | None = None  # which no other unfinished run has
    labels: dict[str, str] = {}
    start_at: datetime | None = None  # no worker takes it sooner
    deadline: datetime | None = None
    schedule: str | None = None  # the expression and time zone of the one that fired it

    def is_inherited(self, event: Event) -> bool:
        """Tell whether a fork copied this event from its source. Such copies keep their times."""
        return self.forked_from is not None and event.time < self.time


class RunRestarted(RunCreated, tag="run.restarted", kw_only=True):
    """A fresh history begins. It holds all that carries over, so a replay reads from here."""

    restarts: int
    first_call: int  # numbers go on, so that each names one call of the run
    spent: Spent
    by_model: dict[str, Spent] = {}
    setbacks: int = 0
    handled_failures: int = 0
    expires: Schedule = {}  # of the history that ends here
    earlier_due_at: datetime | None = None  # when the next class of any earlier history is due


class HistoryPruned(Event, tag="history.pruned", kw_only=True):
    """Data of the histories before a restart has expired. The latest such event says all of it."""

    before: dict[DataClass, int]  # the seq of a restart
    kept: tuple[int, ...] = ()  # the `value.published` events that are still their key's latest
    earlier_due_at: datetime | None = None
    signature: str | None = None


class RunPaused(Event, tag="run.paused", kw_only=True):
    by: str


class RunUnpaused(Event, tag="run.unpaused", kw_only=True):
    by: str


class ResumeRequested(Event, tag="resume.requested", kw_only=True):
    """The next worker is to try again what stopped the run, as a resume with these options."""

    by: str
    note: str | None = None
    budget: Budget | None = None
    on_edit: OnEdit = "keep"
    at: int | None = None
    retry_failed: bool = False
    insists: bool = False  # on "keep", which otherwise gives way to a workflow's own `on_edit`
    keeps_on: bool = (
        False  # That "keep" also holds whenever a worker with this `code` wakes the run.
    )
    # Digests of the code and of the plan that the person was shown, which a worker must match.
    code: str | None = None
    redone: str | None = None


class RunStarted(Event, tag="run.started", kw_only=True):
    """A process took the run. Payload: the workflow's arguments, if they changed."""

    owner: str
    on_edit: OnEdit
    explicit: bool = False
    workflow: Origin | None = None  # if it changed
    budget: Budget | None = None  # if it changed
    retry: tuple[int, ...] = ()  # failed or blocked calls that get new attempts
    since: int | None = None  # a child's records count from this call of its parent
    dequeued: bool = False  # its first start, which counts against its queue's rate
    unqueued: bool = False  # a child that is now under a grant or probe, and so not for workers


class RunInterrupted(Event, tag="run.interrupted", kw_only=True):
    """The run's owner has died. Whoever finds that out writes this."""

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
    kept: int = 0  # of the reused results, those of code that has changed since
    usd: float = 0.0
    tokens: int = 0
    calls: int = 0
    unpriced_tokens: int = 0
    unknown_requests: int = 0
    bad_input: bool = False  # the final exception was a UsageError
    failed_calls: tuple[int, ...] = ()  # the failures that ended the run
    cleanup: tuple[int, ...] = ()  # steps completed by branches that had received one of them
    unused: tuple[int, ...] = ()  # recorded calls that the finished workflow did not make
    difference: Difference | None = None
    setbacks: int = 0  # problems in its journal and its children's, for `list` to mark
    handled_failures: int = 0  # failed steps and children that did not end it, at any depth
    # It is a queued child whose parent is to be woken, or it has a key and messages to pass on.
    for_parent: bool = False
    expires: Schedule = {}  # of a root run that has finished
    warm_in: str | None = None  # the worker that keeps its replay in memory
    asleep_on: tuple[str, ...] = ()  # the shared limits for which its calls wait


class Warned(Event, tag="run.warned", kw_only=True):
    """The run does something that works today, and may cost money or block a resume later."""

    kind: WarningKind
    text: str


class RunRestored(Event, tag="run.restored", kw_only=True):
    """The run comes from a backup, and may have done more after that backup was made."""


class RunCleared(Event, tag="run.cleared", kw_only=True):
    """A person says that a restored run began no `once` step after its backup was made."""

    by: str
    note: str | None = None


class ChildSpent(Event, tag="child.spent", kw_only=True):
    """A child's running total of spend, where that is ahead of what its call has reported."""

    child: str
    spent: Spent
    unpriced: tuple[str, ...] = ()  # the models for which it has found no price


class SpentLate(Event, tag="run.spent", kw_only=True):
    """A thread or a child that outlasted the run's turn has spent more, as the last event says."""

    more: Spent
    total: Spent


class CancelRequested(Event, tag="cancel.requested", kw_only=True):
    by: str
    through_parent: bool = False


class RunWoken(Event, tag="run.woken", kw_only=True):
    """A child has stopped or been cancelled by itself, which its parent has yet to see."""

    child: str


class RunQueued(Event, tag="run.queued", kw_only=True):
    """A child is left for a worker again: to start over, or to go on after its parent's cancel."""

    queue: str
    since: int | None = None
    budget: Budget | None = None


class ParentWoken(Event, tag="parent.woken", kw_only=True):
    """A queued child has told its parent that it stopped, with a `run.woken` there."""


class SignalSent(Event, tag="signal.sent", kw_only=True):
    """A signal has arrived. Payload: its value."""

    name: str
    by: str
    wakes: bool = True  # not a failed run, whose failed calls a worker would try again
    ask: str | None = None  # the id under which its sender waits for a reply


class StartJoined(Event, tag="start.joined", kw_only=True):
    """A `start` found its key taken, and sent the signal that follows. Payload: its arguments.

    If the run ends without reading that signal, this start takes effect after all.
    """

    workflow: Origin
    queue: str
    priority: int = 0
    budget: Budget | None = None
    by: str | None = None
    labels: dict[str, str] = {}
    start_at: datetime | None = None
    deadline: datetime | None = None


class SignalsPassed(Event, tag="signals.passed", kw_only=True):
    """A run with a key has ended, and those starts' signals that it left unread have gone on."""

    signals: tuple[int, ...] = ()
    to: str | None = None


class RestartAllowed(Event, tag="restart.allowed", kw_only=True):
    """A person says that the run may restart, though it leaves `once` calls unmatched."""

    by: str
    note: str | None = None


class Output(Event, kw_only=True):
    """What a run tells the outside while it goes on."""

    # If the workflow's body wrote it: a digest of where, so that a replay does not again.
    place: str | None = None
    call: int | None = None  # if a step wrote it
    is_one_piece: ClassVar[bool] = True


class StateSet(Output, tag="state.set", kw_only=True):
    """The run has set a key of its state. Payload: the value."""

    key: str
    value_digest: str | None = None  # if the body set it


class ReplySent(Output, tag="reply.sent", kw_only=True):
    """The run has answered a question. Payload: the reply."""

    ask: str


class StreamWritten(Output, tag="stream.written", kw_only=True):
    """The run has written to a stream. Payload: a list of chunks.

    With no payload, it marks what the attempt wrote as abandoned.
    """

    name: str
    offset: int = 0  # of the last
    attempt: int | None = None


class BranchNamed(Event, tag="branch.named", kw_only=True):
    """A branch has a label. Payload: the text that `show` prints for it."""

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
    afresh: bool = False  # a person wants them done again, so no reply of a model is reused


class CallEvent(Event, kw_only=True):
    call: int


class CallStarted(CallEvent, tag="call.started", kw_only=True):
    """A call and its first attempt. Payload: its arguments, unless `record_inputs` is off."""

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
    once: bool = False
    grants: tuple[str, ...] = ()  # the approvals that cover the attempt
    traced: bool = False  # each attempt is meant to leave a trace
    cached: bool = False  # it is answered from the cache, so it is no call for the budget
    sections: Sections = {}  # those of `code` that the run has not described yet
    shapes: dict[str, tuple[str, ...]] = {}  # the fields of steps and classes that are new to it


class AttemptStarted(CallEvent, tag="attempt.started", kw_only=True):
    """A call's second or later attempt has begun."""

    attempt: int
    code: str
    once: bool = False
    grants: tuple[str, ...] = ()
    sections: Sections = {}


class AttemptFailed(CallEvent, tag="attempt.failed", kw_only=True):
    """An attempt has failed. Payload: the exception, and the result if a check refused one."""

    attempt: int
    how: How  # "withheld": the step was not let start
    error: str
    then: Literal["retry", "fail", "block"]
    retry_at: datetime | None = None
    not_done: bool = False  # it is known to have had no effect
    repeats: Repeat | None = None
    left_running: str | None = None  # the owner in whose process a `once` step's thread went on
    by_provider: bool = False  # the error is that of a model's provider


class CallSucceeded(CallEvent, tag="call.succeeded", kw_only=True):
    """A call has its result, which is the payload."""

    signal: int | None = None  # the seq of the signal that a `receive` consumed
    reconciled: bool = False  # the result came from the step's `reconcile`
    setbacks: int = 0  # of a child run
    handled_failures: int = 0  # in a child run
    version: int | None = None  # that a `latest` read; 0 if the key had none
    source: CacheSource | None = None


class CallRead(CallEvent, tag="call.read", kw_only=True):
    """An attempt has read something.

    Payload: the files, folders, variables and globals, with their digests.
    """


class FilesChanged(Event, tag="files.changed", kw_only=True):
    """The run changes files. Payload: for each path, the digests that it has had in the run.

    There are none while the change is under way, and a folder that is moved or deleted has null.
    """

    settles: bool = False  # it gives the digests of all whose change was under way
    is_one_piece: ClassVar[bool] = True


class ProcessesRan(Event, tag="processes.ran", kw_only=True):
    """An attempt has started processes. Payload: their folders, and the paths that they name.

    The times are in seconds by its machine's clock, which is the one that dates files.
    """

    id: str
    began: float
    ended: float | None = None
    is_one_piece: ClassVar[bool] = True


class ResultsKept(Event, tag="results.kept", kw_only=True):
    """The results of these calls stand although they are out of date. They are listed by cause.

    Those with no cause are up to date again.
    """

    calls: dict[str, list[int]] = {}
    count: int | None = None  # with those of its children, if no `run.stopped` follows to say it


class ResultCached(CallEvent, tag="result.cached", kw_only=True):
    """A result has entered the cache. Payload: the result, and what was read to make it."""

    key: str


class CallCancelled(CallEvent, tag="call.cancelled", kw_only=True):
    """The workflow stopped waiting for the call."""

    held: bool = False  # the cancellation waited until here, for an effect to be settled
    with_run: bool = False  # the workflow was still waiting for it when the run ended


class CallResolved(CallEvent, tag="call.resolved", kw_only=True):
    """An operator's decision. Payload: the result or failure that the call now has, if new."""

    action: Action
    by: str  # the operating-system user
    note: str | None = None
    arguments: str | None = None
    code: str | None = None
    overrides: bool = False  # a fork goes on as if the call had returned this


class FoundNotDone(CallEvent, tag="call.not_done", kw_only=True):
    """`reconcile` found that nothing happened. Payload: the failure, if the call now fails."""

    blocks: bool = False


class ApprovalRequested(CallEvent, tag="approval.requested", kw_only=True):
    """The run asks for approval. Payload: what is to be approved."""

    id: str
    name: str
    role: str | None = None
    until: datetime | None = None  # the deadline for an answer
    valid_for_seconds: float | None = None
    renewal: bool = False
    choices: dict[str, list[str]] = {}  # the members of each enum in it, for an edit

    is_one_piece: ClassVar[bool] = True


class ApprovalAnswered(CallEvent, tag="approval.answered", kw_only=True):
    """A person has answered. Payload: the grant or the `Rejected` that the workflow gets."""

    id: str
    granted: bool
    by: str
    identified: Identified
    note: str | None = None
    until: datetime | None = None  # when the grant lapses


class ApprovalEdited(CallEvent, tag="approval.edited", kw_only=True):
    """The approver has changed the value, and the answer follows. Payload: what is granted."""

    id: str
    is_one_piece: ClassVar[bool] = True


class ApprovalRevoked(CallEvent, tag="approval.revoked", kw_only=True):
    id: str
    by: str
    identified: Identified
    note: str | None = None


class ApprovalExpired(CallEvent, tag="approval.expired", kw_only=True):
    """Nobody answered in time. Payload: the `Expired` that the workflow gets."""

    id: str


class ProbeTaken(CallEvent, tag="probe.taken", kw_only=True):
    """The probe of an `unchanged` block has run. Payload: what it is now expected to return."""


class ProbeDiffered(CallEvent, tag="probe.differed", kw_only=True):
    """A probe has returned something else. Payload: the old and the new value."""

    blocks: bool


class UsageReported(CallEvent, tag="usage.reported", kw_only=True):
    attempt: int
    usd: float = 0.0
    tokens: int = 0
    calls: int = 0  # steps of a child run
    unpriced_tokens: int = 0
    unknown_requests: int = 0
    model: str | None = None
    workflow: str | None = None  # if it is first counted here, and so is in the index of spend
    session: str | None = None  # of a command-line agent, whose totals include this
    replaces: bool = False  # it stands for the attempt's requests that were not yet billed
    lacks_price: bool = False  # a budget in dollars has met its unpriced tokens


class ModelAsked(CallEvent, tag="model.asked", kw_only=True):
    """An attempt is sending a request to a model."""

    attempt: int
    id: str


class ModelAnswered(CallEvent, tag="model.answered", kw_only=True):
    """A request to a model has ended. Payload: the request and the reply, which are a trace."""

    attempt: int
    id: str
    api: Api
    host: str
    model: str | None = None
    status: int = 0  # of HTTP, if there was a reply
    outcome: RequestOutcome
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    spent: Spent = Spent()  # or, if it is reused, saved
    estimated: bool = False  # the reply did not say what it used
    unbilled: bool = False  # a `usage.reported` is to follow, when the attempt ends
    request: str | None = None  # its digest, if the reply may be reused
    reuses: str | None = None  # the id of the request whose reply it was given
    content: str | None = None  # the digest of the payload's one part
    size: int = 0
    is_one_piece: ClassVar[bool] = True


class ProgressEmitted(CallEvent, tag="progress.emitted", kw_only=True):
    """A step has reported progress. Payload: the text."""

    attempt: int
    text: str = ""  # where 0.1.0 put it
    is_one_piece: ClassVar[bool] = True


class EvidenceAttached(Event, tag="evidence.attached", kw_only=True):
    """A file of evidence is attached. Without a `digest`, the event says why there is none."""

    call: int | None = None  # None for the workflow's own evidence
    attempt: int  # for the workflow's own: how many times the run has been started
    name: str
    kind: EvidenceKind
    digest: str | None = None  # of the content, once masked. It also names the blob, unless:
    encrypted: str | None = None  # the name of the blob
    size: int = 0
    masked: bool = False
    stale: bool = False  # last changed before the attempt began
    explicit: bool = False  # the step attached it, and so vouches for it whatever its age
    late: bool = False  # copied only when the run was resumed after a crash
    missing: str | None = None

    @property
    def blob(self) -> str:
        return self.encrypted or self.digest or ""


class ValuePublished(CallEvent, tag="value.published", kw_only=True):
    """The run has published a version of a key. Payload: the value."""

    key: str
    version: int

    is_one_piece: ClassVar[bool] = True


class CommitMade(CallEvent, tag="commit.made", kw_only=True):
    commit: str
    repo: str
    change: str  # a digest of the files before and after, which a cherry-pick keeps
    trailers: tuple[str, ...]


class WorkerReported(CallEvent, tag="worker.reported", kw_only=True):
    attempt: int
    kind: str
    message: str
    recovered: bool | None


class CommandExited(CallEvent, tag="command.exited", kw_only=True):
    attempt: int
    program: str
    command: str  # a digest of its words and folder
    returncode: int


class TraceRead(CallEvent, tag="trace.read", kw_only=True):
    """The trace of an `agent` call has problems in it, which `list` is to mark."""

    attempt: int
    setbacks: int


class AgentNoted(CallEvent, tag="agent.noted", kw_only=True):
    """What an agent's next attempt needs in order to go on. Payload: the answer, if it has one."""

    attempt: int
    state: Literal["open", "cut", "ended"]  # of the agent's process
    session: str | None = None
    began: Literal["new", "continued", "afresh"] = "new"  # "afresh": the session before was gone
    cwd: str | None = None  # in full, so that a resume from elsewhere goes on in the same place
    has_spoken: bool = False  # in any attempt, and so may have acted
    replies: int = 0  # that the session had saved before the message which it is now to answer
    cap_from_usd: float = 0.0  # what the call had spent when the agent's own cap last began anew
    denied: tuple[str, ...] = ()  # the tools that it could not use, as it was granted none
    unfinished: tuple[str, ...] = ()  # the kinds of work that were under way when it answered
    # Of the process at work, by model: prices that are not charged yet, as it may state its own,
    # and what it has stated so far.
    uncounted: dict[str, Spent] = {}
    stated: dict[str, Spent] = {}
    # Of the session before that process: the agent's totals, what was charged, and the number of
    # requests in its files.
    totals: dict[str, Spent] = {}
    charged_before: dict[str, Spent] = {}
    requests_before: int = 0
    is_one_piece: ClassVar[bool] = True


class BaseRead(Event, tag="base.read", kw_only=True):
    """A repository's HEAD, from which isolated agents start until their branch has moved on."""

    repo: str
    commit: str


class WorktreeNoted(CallEvent, tag="worktree.noted", kw_only=True):
    """Where an isolated agent works.

    Payload, with a `commit`: the files that have changed since `base`, and the diff.
    """

    repo: str  # its top folder
    git_dir: str
    ref: str
    folder: str | None  # a fork has none of its source's
    base: str
    start: str  # the base, or the commit of the call that this one follows up
    commit: str | None = None
    is_one_piece: ClassVar[bool] = True


class ThreadWritten(Event, tag="thread.written", kw_only=True):
    """LangGraph has saved something of a thread. Payload: a checkpoint, or a task's writes."""

    expires: Schedule = {}


class ThreadUsed(Event, tag="thread.used", kw_only=True):
    """What one reply of a model in a LangGraph thread cost."""

    reply: str  # a digest of its id
    usd: float = 0.0
    tokens: int = 0
    unpriced_tokens: int = 0
    workflow: str | None = None
    model: str | None = None
    spent: Spent = Spent()  # by the thread so far


class AuditSaved(Event, tag="audit.saved", kw_only=True):
    report: str  # the digest of the file, which the event before names
    by: str
    setbacks: int


class HoldPlaced(Event, tag="hold.placed", kw_only=True):
    by: str
    note: str | None = None


class HoldReleased(Event, tag="hold.released", kw_only=True):
    by: str
    note: str | None = None


class ExpiryMoved(Event, tag="expiry.moved", kw_only=True):
    expires: Schedule
    why: str


class RunPruned(Event, tag="run.pruned", kw_only=True):
    """These classes of the run's data have expired, in all the events before this one."""

    expired: tuple[DataClass, ...] = ()
    kept: tuple[int, ...] = ()  # the `value.published` events that are still their key's latest
    # In a root run:
    expires: Schedule = {}  # what is left
    spared: tuple[DataClass, ...] = ()  # due, and to be looked at again when such a key moves on
    signature: str | None = None


class StoreCreated(Event, tag="store.created", kw_only=True):
    """The store has its id. This event and those defined below it are in the store's own chain."""

    store: str


class PolicySet(Event, tag="policy.set", kw_only=True):
    key: str
    value: bool | int | float | str | None
    by: str


class PersonSet(Event, tag="person.set", kw_only=True):
    name: str
    by: str
    roles: tuple[str, ...] = ()
    removed: bool = False


class TokenIssued(Event, tag="token.issued", kw_only=True):
    digest: str
    person: str
    rights: tuple[Right, ...]
    until: datetime
    by: str
    once: bool = False
    session_of: str | None = None  # the digest of the token that it was signed in with


class TokenRevoked(Event, tag="token.revoked", kw_only=True):
    digest: str
    by: str


class EvidenceRead(Event, tag="evidence.read", kw_only=True):
    """Someone read evidence through the service. `file` is the `seq` of its `evidence.attached`."""

    run: str
    file: int
    by: str


class StoreVerified(Event, tag="store.verified", kw_only=True):
    by: str
    runs: int
    problem: str | None = None


class KeyRecorded(Event, tag="key.recorded", kw_only=True):
    key: str  # its id
    public: str  # the Ed25519 key that signs seals and bundles, in base64
    by: str | None = None  # who rotated to it
    replaces_lost: bool = False  # so the key before could not vouch for it
    signature: str | None = None  # by the key before


class SealMade(Event, tag="seal.made", kw_only=True):
    """The store was sealed.

    Payload: the last event of each run that has grown since the last seal.
    """

    by: str


class AnswerRefused(Event, tag="answer.refused", kw_only=True):
    approval: str
    by: str
    why: str


class StorePruned(Event, tag="store.pruned", kw_only=True):
    """A prune has deleted one batch of data."""

    by: str
    runs: dict[DataClass, int] = {}  # how many runs lost each class
    histories: int = 0  # how many lost something from before a restart
    files: int = 0
    file_bytes: int = 0
    tracked: int = 0
    tombstones: str | None = None  # their digest
    signature: str | None = None


class BackupMade(Event, tag="backup.made", kw_only=True):
    backup: str
    by: str
    seconds: float


class BackupDrilled(Event, tag="backup.drilled", kw_only=True):
    backup: str
    by: str
    seconds: float
    problem: str | None = None


class StoreRestored(Event, tag="store.restored", kw_only=True):
    backup: str
    by: str


class StoreDormant(Event, tag="store.dormant", kw_only=True):
    """The store is a restored copy, which nobody has yet made the live store."""


class RequestsKept(Event, tag="requests.kept", kw_only=True):
    """The store has begun to keep requests to models, and its user has been told."""


class StoreActivated(Event, tag="store.activated", kw_only=True):
    line: str  # which tells its backups from those of the store that it was restored from
    by: str


Prune: TypeAlias = RunPruned | HistoryPruned | StorePruned
Signed: TypeAlias = Prune | KeyRecorded  # `signature` must stay the last field of each

AnyEvent: TypeAlias = (
    RunCreated
    | RunRestarted
    | HistoryPruned
    | RunPaused
    | RunUnpaused
    | ResumeRequested
    | StateSet
    | ReplySent
    | StreamWritten
    | ApprovalEdited
    | RunStarted
    | RunInterrupted
    | RunWaiting
    | RunContinued
    | RunStopped
    | Warned
    | RunRestored
    | RunCleared
    | ChildSpent
    | CancelRequested
    | RunWoken
    | RunQueued
    | ParentWoken
    | SignalSent
    | BranchNamed
    | ValueDrawn
    | CallsSuperseded
    | CallStarted
    | AttemptStarted
    | AttemptFailed
    | CallSucceeded
    | CallRead
    | FilesChanged
    | ProcessesRan
    | ResultsKept
    | ResultCached
    | CallCancelled
    | CallResolved
    | UsageReported
    | ProgressEmitted
    | FoundNotDone
    | ApprovalRequested
    | ApprovalAnswered
    | ApprovalRevoked
    | ApprovalExpired
    | ProbeTaken
    | ProbeDiffered
    | EvidenceAttached
    | ValuePublished
    | CommitMade
    | WorkerReported
    | CommandExited
    | TraceRead
    | AgentNoted
    | BaseRead
    | WorktreeNoted
    | ThreadWritten
    | ThreadUsed
    | AuditSaved
    | HoldPlaced
    | HoldReleased
    | ExpiryMoved
    | RunPruned
    | StoreCreated
    | PolicySet
    | PersonSet
    | TokenIssued
    | TokenRevoked
    | EvidenceRead
    | StoreVerified
    | KeyRecorded
    | SealMade
    | AnswerRefused
    | StorePruned
    | BackupMade
    | BackupDrilled
    | StoreRestored
    | StoreDormant
    | StoreActivated
    | StartJoined
    | SignalsPassed
    | RestartAllowed
    | ModelAsked
    | ModelAnswered
    | SpentLate
    | RequestsKept
)
