"""A turn: one process's hold on a run, from taking it to letting it go.

Everything happens in `Turn.pump`, a callback on the turn's event loop. It commits the events that
are ready, applies them to the history, advances the workflow, launches the calls that the record
cannot answer, and sees whether anything can still move. If nothing can, `ending.decide` says how
the turn ends, and the turn lets go of the run.

A turn is also the scope of its calls, and holds what they share: the recorder, the account of
spending, the slots of `limit=` and the list of waits.
"""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Protocol, cast

import msgspec

from wakelog.engine.journal import family, ownership
from wakelog.engine.journal.recorder import LeaseRenewer, Recorder
from wakelog.engine.live import ending, scope
from wakelog.engine.live.accounts import Account
from wakelog.engine.live.changes import ChangeLog
from wakelog.engine.live.ending import Ending
from wakelog.engine.live.scope import Level, Scope, Stop
from wakelog.engine.live.slots import Slots
from wakelog.engine.live.waits import Receivers, Waits
from wakelog.engine.replay.replay import Replay
from wakelog.engine.replay.request import Request
from wakelog.engine.replay.reuse import EARLIER_WORK_RAN_AGAIN
from wakelog.hosting import threads
from wakelog.model import clock
from wakelog.model import events as ev
from wakelog.model.budget import Spent
from wakelog.model.errors import NondeterminismError, StorageError, warn
from wakelog.model.values import Captured, capture
from wakelog.storage.appender import Appender, Draft
from wakelog.storage.interfaces import Storage

if TYPE_CHECKING:
    from wakelog.engine.journal.relatives import Relatives
    from wakelog.engine.live.shares import LimitShare
    from wakelog.engine.live.telemetry import RunSpan

UNWIND_SECONDS = 5  # for cancelled attempts to finish their own clean-up
_CLOCK_CHECK_SECONDS = 5  # The loop's timers do not notice a suspend or a corrected clock.
_SLEEPER_SECONDS = 1  # between a live run's looks at the limits on which its calls sleep
_BRIEF_WAIT = timedelta(seconds=1)  # which is not worth a change of status
_PATIENCE = timedelta(minutes=1)  # the longest wait that a caller sits out
_MAY_WAIT = Level.NONE, Level.INTERRUPT  # the levels at which a wait can still end
# The events, mostly written by others, that a turn has to act on.
_NEWS = frozenset(
    {ev.CancelRequested, ev.SignalSent, ev.CallResolved, ev.ApprovalAnswered}
    | {ev.CallsSuperseded, ev.CallCancelled, ev.RunWoken, ev.ChildSpent, ev.RunPaused}
    | {ev.SpentLate}
)
_NOTHING: dict[str, Any] = {}  # It is shared, since a history keeps every start in memory.
_STUCK = (
    "The workflow waits for something that is not a wakelog call and that no branch can bring "
    "about. Waiting on threads, sockets or another loop belongs in a step."
)


class SandboxHooks(Protocol):
    """What `wakelog.testing` puts around a store's runs."""

    def stub_for(self, step: str) -> Callable[..., Any] | None: ...

    def stays(self, turn: Any) -> bool | None:
        """Say whether a turn that can only wait keeps its run. None leaves that to the engine."""


class Runtime:
    """What all the turns of one open store share."""

    def __init__(
        self,
        storage: Storage,
        lease_seconds: float,
        renewer: LeaseRenewer,
        sandbox: SandboxHooks | None = None,
    ) -> None:
        self.storage, self.lease_seconds = storage, lease_seconds
        self.renewer, self.sandbox = renewer, sandbox
        self.shares: dict[str, LimitShare] = {}  # by the limit's name

    def share_of(self, limit: str) -> "LimitShare":
        if limit not in self.shares:
            from wakelog.engine.live.shares import LimitShare

            made = LimitShare(self.storage, limit, self.lease_seconds, self.renewer)
            self.shares.setdefault(limit, made)  # Another thread may have been quicker.
        return self.shares[limit]

    def rest(self) -> None:
        """Settle up with every shared limit, since the process may be about to end."""
        for share in list(self.shares.values()):
            share.rest()

    def close(self) -> None:
        for share in list(self.shares.values()):
            share.fail_as_closed()
        self.renewer.close()

    @functools.cached_property
    def relatives(self) -> "Relatives":
        from wakelog.engine.journal.relatives import Relatives

        return Relatives(self.storage)


class _LiveCall(Protocol):
    """What a turn needs of a call. `call.py` has the class, which depends on this module."""

    kind: ev.CallKind
    is_launched: bool

    def launch(self, turn: "Turn", stop: Stop | None = None) -> None: ...
    def wake(self) -> None: ...
    def expire(self) -> None: ...
    def stop(self, cause: Stop) -> None: ...
    def stop_but_for_effects(self, cause: Stop) -> None: ...
    def record_cancellation(self) -> None: ...


class Turn(Scope):
    span: "RunSpan | None" = None
    # After a crash, each start is committed first, so that the journal shows which call kills it.
    follows_a_crash = False
    has_acted = True  # since its workflow's evidence was last copied
    successor: str | None = None  # the owner to which it has handed the run, at a restart
    # A warm turn has let go of its run, but keeps its replay and can take the run again.
    is_warm = False
    warm_in: str | None = None  # the worker that would keep it warm
    may_stay_warm = True  # Nothing but the journal and the clock can end its waits.
    _changes: ChangeLog | None = None
    _look_at_limits_at = 0.0  # by the loop's clock

    def __init__(
        self,
        runtime: Runtime,
        recorder: Recorder,
        replay: Replay,
        parent: "Turn | None",
        steps_loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        """`async def` steps run on `steps_loop`, if that is not the turn's own."""
        self.runtime, self.recorder, self.replay = runtime, recorder, replay
        self.log, self.history, self.parent = replay.log, replay.history, parent
        self.host, self.steps_loop = asyncio.get_running_loop(), steps_loop
        created = self.history.created
        # 0.1.0 stored in a queued child what was left of its parent's budget, which binds anyway.
        budget = replay.intent.budget if created.parent and created.budget else self.history.budget
        self.account: Account = Account(
            recorder, budget, parent.account if parent else None, lambda: runtime.relatives
        )
        self.slots = Slots()
        self.waits = Waits(self.log.run_id, replay.intent.family.count_wait)
        self.receivers = Receivers(self.history.inbox)
        self._superseded: set[int] = set()  # by this turn, which the history may not know yet
        self.busy: set[Scope] = set()  # the calls that have a task
        self.children: dict[str, Callable[[], None]] = {}  # what wakes the call of each child
        self.in_line: set[object] = set()  # the tickets that wait for a shared limit
        self.next_call = self.history.next_call
        self.is_scheduled = True  # A pump is under way or due, or else none may run.
        self.process_id = os.getpid()  # A process that a step forks must leave the journal alone.
        self._is_holding = False
        self._awaiting_commit: list[asyncio.Future[None]] = []
        self._described_code = set(self.history.sections)
        self._warned = {event.text for event in self.history.warnings}

    # What its calls use.

    def wake(self) -> None:
        if not self.is_scheduled:
            self.is_scheduled = True
            self.host.call_soon(self.pump)

    def on_stop(self) -> None:
        self.wake()

    async def committed(self) -> None:
        """Wait until every event added so far is in the journal, and the news has been read."""
        self.recorder.is_urgent = True
        self._awaiting_commit.append(future := self.host.create_future())
        self.wake()
        await future

    def warn(self, kind: ev.WarningKind, text: str, file: str, line: int) -> None:
        """Record and show a warning, once in a run. It is safe from any thread."""
        if (text := ev.clipped(text)) not in self._warned:
            self._warned.add(text)
            self.recorder.add(ev.Warned(kind=kind, text=text))
            warn(text, file, line)

    @property
    def changes(self) -> ChangeLog:
        """The log of the files that the run changes, which most runs never need."""
        if self._changes is None:
            with self.account.activity.lock:
                self._changes = self._changes or ChangeLog(self.recorder, self.replay)
        return self._changes

    def check_leases(self) -> None:
        """Check those above too: an inline child's lease may outlast its parent's."""
        self.recorder.check_lease()
        if self.parent:
            self.parent.check_leases()

    def lineage(self) -> list["Turn"]:
        """List this turn and those above it in this process."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def is_only_in_line(self) -> bool:
        """Say whether all that keeps the turn is a wait in line for a shared limit.

        The calls in line may be those of a child in its process. It is safe from any thread.
        """
        busy = list(self.busy)
        children = [turn for call in busy for turn in call.inner() if isinstance(turn, Turn)]
        is_idle = len(children) == len(busy) and all(turn.is_only_in_line() for turn in children)
        return is_idle and bool(self.in_line or children)

    # Recording the starts of calls.

    def record_start(self, request: Request, **fields: Any) -> None:
        """Give a call the next number and a new record, which supersedes what it will outdate."""
        branch = request.branch
        if branch.recorded:
            self._supersede_from(request, request.ordinal)
        if branch.parent:
            self._name_branches(request)
        request.number, request.record = self.next_call, None
        self.next_call += 1
        self.replay.visited.add(request.number)
        event = ev.CallStarted(
            call=request.number,
            branch=branch.path,
            ordinal=request.ordinal,
            kind=request.kind,
            name=request.name,
            arguments=request.digest,
            code=request.code,
            occurrence=request.occurrence or 0,
            sections=_NOTHING,
            shapes=_NOTHING,
            **fields,
        )
        if request.code not in self._described_code:
            event.sections = self._undescribed_sections(request)
        if (shapes := self.replay.shapes) and shapes.unrecorded:
            event.shapes, shapes.unrecorded = shapes.unrecorded, {}
        self.recorder.add(event, request.arguments if request.records_inputs else None)

    def record_next_attempt(self, request: Request, attempt: int, **fields: Any) -> None:
        assert request.number
        self._supersede_from(request, request.ordinal + 1)
        fields |= {"code": request.code, "sections": self._undescribed_sections(request)}
        self.recorder.add(ev.AttemptStarted(call=request.number, attempt=attempt, **fields))

    def _undescribed_sections(self, request: Request) -> ev.Sections:
        """Give the sections of a call's code that the run has yet to record."""
        described = self._described_code
        if request.code in described:
            return {}
        new = {key: parts for key, parts in request.sections().items() if key not in described}
        described.update(new, [request.code])
        return new

    def _supersede_from(self, request: Request, ordinal: int) -> None:
        """Supersede the branch's records from `ordinal` on, which a new outcome will outdate.

        The marks alone would keep them from being reused. Saying so at once is what returns their
        signals to the inbox in order.
        """
        branch = request.branch
        if branch.recorded is None or branch.rewound:
            return
        branch.rewound = True
        replaced = branch.recorded.calls.get(request.ordinal)
        by_reason: dict[str, list[int]] = {}
        for record in branch.recorded.since(ordinal, branch.next_task):
            if record.is_overridden and record is not replaced:
                continue  # It stands for as long as the same call is made there.
            why = request.why if record is replaced else EARLIER_WORK_RAN_AGAIN
            by_reason.setdefault(why, []).append(record.start.call)
        for why, calls in by_reason.items():
            self._supersede(calls, why)

    def _supersede(self, calls: list[int], why: str) -> None:
        if new := tuple(call for call in dict.fromkeys(calls) if call not in self._superseded):
            self._superseded.update(new)
            self.recorder.add(ev.CallsSuperseded(calls=new, why=why), then=_ignore)

    def _name_branches(self, request: Request) -> None:
        for branch in request.branch.lineage():
            if branch.label is not None and branch.path not in self.history.labels:
                label = capture(branch.label, self.replay.classes, "A branch")
                self.recorder.add(ev.BranchNamed(branch=branch.path), label)
            branch.label = None

    # Holding the run.

    def _prepare(self) -> None:
        """Set up what lasts for one hold on the run. A warm turn has several."""
        replay, workflow = self.replay, self.replay.workflow
        copier = workflow.evidence_copier
        self._evidence = copier(self.recorder) if copier else None
        self._outcome: Ending | None = None  # the workflow's own
        self._given_up: list[Any] = []  # to interrupt, once the effects under way have ended
        self._end: Ending | BaseException | None = None
        self._ended: asyncio.Future[None] = self.host.create_future()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._counted = len(replay.reused), replay.kept
        replay.live, replay.host, replay.wake = self, self.host, self.wake
        self.recorder.on_news = functools.partial(threads.call_from_thread, self.host, self.wake)

    def begin_span(self, status_before: str | None) -> None:
        """Trace this hold on the run, under the span that is current, if the program traces."""
        if "opentelemetry.trace" in sys.modules:
            from wakelog.engine.live.telemetry import run_span

            self.span = run_span(self.log.run_id, self.replay.workflow.name, status_before)

    async def run(self, outer: Scope) -> Ending:
        """Drive the run until it lets go. Whatever interrupts that is recorded, and then raised."""
        self._prepare()
        self.runtime.renewer.add(self.recorder)
        self.enter(outer)
        try:
            await self._begin()
            while self._end is None:
                try:
                    await self._ended
                except asyncio.CancelledError as error:
                    self._ended = self.host.create_future()
                    if self.level is Level.DROP:  # A second Ctrl-C waits for nothing.
                        self.busy.clear()
                    self.stop(scope.interrupted(error))
                    self.wake()
        finally:
            self._finish()
        end, self._end, self._outcome = self._end, None, None
        if isinstance(end, BaseException):
            raise end
        if self.span:
            self.span.end(end.event, end.error)
        if end.event.status in ("interrupted", "blocked") and end.error:
            raise end.error
        return end

    async def _begin(self) -> None:
        try:
            family.recall_children(self.recorder)
            if self.account.is_budgeted and not self.replay.has_begun:
                self._count_unheard_children()
            if self.log.news is not None:
                self._catch_up()
            if self.history.deadline:
                self._watch_deadline(self.history.deadline)
            if self._evidence:
                await self._evidence.begin(after_crash=self.follows_a_crash)
        except BaseException as error:
            self.stop(scope.interrupted(error))
        self._is_holding = True
        self.host.call_soon(self.pump)

    def _count_unheard_children(self) -> None:
        for event in family.unheard_of_children(self.log.storage, self.history):
            if any(event.spent.beyond(self.account.children.get(event.child, Spent()))):
                self.account.note_child(event.child, event.spent)
                self.recorder.add(event)

    def _calls(self) -> list[_LiveCall]:
        return cast(list[_LiveCall], self.inner())

    def _catch_up(self) -> None:
        """Hear what was written to the journal while this turn was not the owner."""
        news, self.log.news = self.log.news or (), None
        for event in news:
            if type(event) in _NEWS:
                self._hear(event)
        if self.children:
            self._wake_children()
        self._look_at_limits_at = self.host.time() + _SLEEPER_SECONDS
        for limit in list(self.waits.asleep):
            self._wake_sleepers(limit)

    def _wake_children(self) -> None:
        """Look at each child that has stopped, since a kill may have come before it could tell."""
        rows = self.log.storage.journal.rows(parent=self.log.run_id, statuses=["queued", "running"])
        with_workers = {row.id for row in rows if row.queue}
        for call in self._calls():
            if call.kind == "child" and getattr(call, "run_id", None) not in with_workers:
                call.wake()

    def _wake_sleepers(self, limit: str) -> None:
        for call in list(self.waits.asleep.get(limit, ())):
            cast(_LiveCall, call).wake()

    def _watch_deadline(self, deadline: datetime) -> None:
        seconds = (deadline - clock.now()).total_seconds()
        if seconds > 0:
            delay = min(seconds, _CLOCK_CHECK_SECONDS)
            self._timers["deadline"] = self.host.call_later(delay, self._watch_deadline, deadline)
        else:
            with contextlib.suppress(StorageError):  # The commit will meet it too.
                family.cancel_overdue(self.log.storage, self.log.run_id)
            self.recorder.is_urgent = True
            self.wake()

    def pump(self) -> None:
        """Move the run on as far as it can go without waiting."""
        if not self._is_holding:
            return
        self.is_scheduled = True  # What is added from here on is seen before this returns.
        recorder = self.recorder
        try:
            self._commit()
            # A turn that is interrupted from the start replays once, to reach the calls in doubt.
            if not self.level or (self.level is Level.INTERRUPT and not self.replay.has_begun):
                try:
                    self._advance_workflow()
                except NondeterminismError as error:
                    self._workflow_ended(ending.failed(self.replay, error))
            if self.waits.all and self.level in _MAY_WAIT and not recorder.is_urgent:
                self._end_waits()
            if self.slots.has_news and not self.level and self.slots.dispatch():
                self.host.call_soon(self.wake)  # after the first steps of this wave
            if self.waits.all or not self.busy:
                self._take_stock()
        except BaseException as error:
            self.stop(scope.interrupted(error))
            for future in self._awaiting_commit:
                future.cancel()
            recorder.is_urgent, self._outcome = False, None
            if not self.busy:
                self._let_go(self._decide())
        self.is_scheduled = False
        if recorder.is_urgent:
            self.wake()

    def _commit(self) -> None:
        recorder = self.recorder
        if recorder.error:
            raise recorder.error
        if recorder.is_urgent:
            recorder.is_urgent = False
            recorder.flush()
        if self._awaiting_commit:
            for future in self._awaiting_commit:
                if not future.done():
                    future.set_result(None)
            self._awaiting_commit.clear()
        recorder.apply_committed(self._hear, _NEWS)

    def _hear(self, event: ev.Event) -> None:
        match event:
            case ev.CancelRequested():
                self.stop(scope.cancelled(event.by))
                self._timers["cancel"] = self.host.call_later(UNWIND_SECONDS, self.drop)
            case ev.RunPaused():
                self.stop(scope.paused(event.by))
            case ev.SignalSent():
                self.receivers.inbox_changed(event.name)
            case ev.CallResolved() | ev.ApprovalAnswered():
                for call in self.waits.ended_by(self.log.run_id, event.call):
                    cast(_LiveCall, call).wake()
            case ev.RunWoken():
                self.children.get(event.child, _ignore)()
            case ev.ChildSpent():
                self.account.note_child(event.child, event.spent)
            case ev.SpentLate():
                self.account.hear_of_late()
            case _:
                self.receivers.inbox_changed()
                if isinstance(event, ev.CallsSuperseded):
                    family.recall_children(self.recorder)

    def _end_waits(self) -> None:
        """Deliver signals and end the waits that are due.

        It runs only when all is committed, since the inbox may be about to get signals back.
        """
        self.receivers.deliver()
        for call in self.waits.due(clock.now()):
            cast(_LiveCall, call).expire()
        if self.waits.asleep and self.host.time() >= self._look_at_limits_at:
            self._look_at_limits_at = self.host.time() + _SLEEPER_SECONDS
            worker = self.replay.intent.worker
            for limit in list(self.waits.asleep):
                if self.runtime.share_of(limit).invites(worker.most_in_line if worker else None):
                    self._wake_sleepers(limit)

    def _advance_workflow(self) -> None:
        replay = self.replay
        known_difference = replay.difference
        replay.advance()
        if (counts := (len(replay.reused), replay.kept)) != self._counted:
            self.account.count(0, counts[0] - self._counted[0], counts[1] - self._counted[1])
            self._counted = counts
        if replay.obstacle:
            self._workflow_ended(ending.of_workflow(replay, clock.now()))
            return
        if replay.newly_kept:
            self._record_kept()
        if replay.to_record or replay.state_to_correct:
            self._record_outputs()
        while replay.withdrawn:
            cast(_LiveCall, replay.withdrawn.pop()).launch(self, scope.GIVEN_UP)
        if replay.difference and not known_difference and not self.parent:
            self.account.activity.messages.append(f"Redoing work: {replay.difference.why}.")
        if replay.finished:
            self._workflow_ended(ending.of_workflow(replay, clock.now()))
            return
        while replay.held:
            cast(_LiveCall, replay.held.pop()).launch(self, scope.GIVEN_UP)
        calls: list[Any] = replay.unanswered
        replay.unanswered = []
        for call in calls:
            if not call.is_launched:
                call.launch(self)
        if replay.signals_to_return:
            self._supersede(replay.signals_to_return, EARLIER_WORK_RAN_AGAIN)
            replay.signals_to_return.clear()

    def _record_kept(self) -> None:
        """Mark the results of older code that the replay has used."""
        from wakelog.engine.journal import kept

        events, self.replay.newly_kept = kept.events_for(self.replay.newly_kept), {}
        for run_id, event in events.items():
            if run_id == self.log.run_id:
                self.recorder.add(event)
            else:  # It is a child that has finished.
                Appender.at_end(self.log.storage, run_id).append(event)

    def _record_outputs(self) -> None:
        recorder, replay = self.recorder, self.replay
        outputs = [*replay.to_record, *replay.state_to_correct.values()]
        replay.to_record, replay.state_to_correct = [], {}
        for event, value in outputs:
            if isinstance(event, ev.StreamWritten) and value:
                recorder.streams.write_now(event, [value.tree])
            else:
                recorder.add(event, value)

    def _workflow_ended(self, outcome: Ending) -> None:
        """Keep the workflow's outcome, start nothing more, and stop the calls that it has left.

        Attempts under way are paid for, so only those that nobody wants are cancelled. After a
        return that is all of them, so the turn itself is given up once its effects have ended.
        """
        replay = self.replay
        self._outcome = None if self.level else outcome
        self.stop(scope.WORKFLOW_ENDED)
        has_returned = outcome.event.status == "succeeded"
        left = cast(list[_LiveCall], list(replay.held))
        if has_returned:
            left += cast(list[_LiveCall], replay.unanswered)
        if replay.finished:
            for call in left:
                call.launch(self)
        if has_returned:
            left, self._given_up = self._calls(), [self]
        else:
            left = [call for call in left if call.is_launched]
            self._given_up = list(left)
        for call in left:
            if has_returned and call.kind == "child":
                call.stop(scope.GIVEN_UP)
            else:
                call.stop_but_for_effects(scope.GIVEN_UP)

    # Letting go.

    def _take_stock(self) -> None:
        """See whether anything can still move, and let go of the run if nothing can."""
        while not self.busy and self._given_up:
            self._given_up.pop().stop(scope.GIVEN_UP)
        is_waiting = bool(self.waits.all) and self.level in _MAY_WAIT
        if is_waiting:
            self._set_timer()
        if self.busy or self.recorder.is_urgent or (self.replay.outside and not self.level):
            return
        if not (self.level or self.waits.all):
            if self.replay.plain_body and self.replay.plain_body.wake_a_waiter():
                self.host.call_soon(self.wake)
                return
            self._workflow_ended(ending.failed(self.replay, NondeterminismError(_STUCK)))
        elif is_waiting and self._stays():
            return
        if self.replay.next_arguments and self.recorder.is_behind:
            self.recorder.is_urgent = True  # The history must have all that is to carry over.
        elif self._evidence and (copying := self._evidence.pending(self.has_acted)):
            self.has_acted = False
            copying.add_done_callback(lambda _: self.wake())
        else:
            self._let_go(self._decide())

    def _set_timer(self) -> None:
        delay: float = _SLEEPER_SECONDS if self.waits.asleep else _CLOCK_CHECK_SECONDS
        if deadline := self.waits.next_deadline():
            delay = min(delay, (deadline - clock.now()).total_seconds())
        if timer := self._timers.get("waits"):
            timer.cancel()
        self._timers["waits"] = self.host.call_later(delay, self.wake)

    def _stays(self) -> bool:
        """Say whether a turn whose calls can only wait sits that out, and keeps the run."""
        waits, intent, sandbox = self.waits.summary(), self.replay.intent, self.runtime.sandbox
        if self.in_line:  # To let go would be to lose its place in the line.
            self._announce(waits.status, waits.reason, None)
            return True
        if sandbox and (is_staying := sandbox.stays(self)) is not None:
            return is_staying
        pause = waits.moves_at - clock.now() if waits.moves_at else timedelta.max
        if pause <= _BRIEF_WAIT:
            return True
        parents = (turn.replay.intent.parent for turn in self.lineage())
        holds_a_slot = intent.worker or any(parent and parent.holds_slot for parent in parents)
        waits_until_done = intent.until == "done" and not self.level and not waits.needs_resume
        if waits_until_done or (pause <= _PATIENCE and not holds_a_slot):
            self._announce(waits.status, waits.reason, waits.wake_at)
            return True
        return False

    def _announce(self, status: ev.Status, reason: str, wake_at: datetime | None) -> None:
        """Tell the journal what a turn that stays is waiting for."""
        said = self.recorder.announced
        if not said or (said.reason, said.wake_at) != (ev.clipped(reason), wake_at):
            event = ev.RunWaiting(status=status, reason=ev.clipped(reason), wake_at=wake_at)
            self.recorder.add(event, then=_ignore)
            self.account.activity.messages.append(reason)

    def _decide(self) -> Ending:
        history, outcome = self.history, self._outcome
        has_returned = outcome is not None and outcome.event.status == "succeeded"
        situation = ending.Situation(
            now=clock.now(),
            cause=self.cause,
            outcome=outcome,
            waits=self.waits.summary() if self.waits.all else None,
            in_doubt=self._call_in_doubt() if has_returned and self.waits.all else None,
            paused_by=history.paused.by if history.paused else None,
            cancelled_by=history.cancel.by if history.cancel else None,
            parent_id=history.created.parent,
            gives_way_to_other_code=self.replay.intent.gives_way_to_other_code,
            left_for_other_code_at=history.left_for_other_code_at,
        )
        end = ending.decide(situation)
        if end.event.status == "cancelled":
            self._record_cancel()
        return end

    def _call_in_doubt(self) -> str | None:
        if not (found := family.in_doubt(self.log.storage, self.log.run_id)):
            return None
        run_id, record = found
        where = "" if run_id == self.log.run_id else f", in child run {run_id}"
        return f"{record} in doubt{where}"

    def _record_cancel(self) -> None:
        if not self.history.cancel:
            by = f"its parent, run {self.history.created.parent}"
            self.recorder.add(ev.CancelRequested(by=by, through_parent=True))
        if self.level is Level.INTERRUPT:
            for call in self._calls():  # These are the ones that stay in doubt.
                call.record_cancellation()

    def _let_go(self, end: Ending) -> None:
        try:
            try:
                if not self._write_ending(end):
                    self.host.call_soon(self.wake)
                    return
            except StorageError as error:
                stop = scope.interrupted(error)
                self.recorder.give_up(self._completed(ending.stopped(stop.status, stop.reason)))
                raise
            self._end = end
        except BaseException as error:
            self._end = error
        self._is_holding = False
        if not self._ended.done():
            self._ended.set_result(None)

    def _write_ending(self, end: Ending) -> bool:
        """Commit the ending. Gives False if there is news, which may be what the run waits for."""
        heeds_news = bool(self.waits.all) and end.event.status in ("waiting", "blocked")
        if end.event.unused:
            family.recall_children(self.recorder, set(end.event.unused))
        is_plain_wait = end.event.status == "waiting" and end.event.wake_at != ev.FOR_OTHER_CODE
        if heeds_news and is_plain_wait and not self.level and self.may_stay_warm:
            end.event.warm_in = self.warm_in
        if self._changes or self.history.has_unsettled_files:
            self.changes.settle()
        if self.history.child_calls and (end.next_arguments or end.event.status == "succeeded"):
            # These totals are final, so they must have the children that it has not waited for.
            self._count_unheard_children()
            heeds_news = True
        event = self._completed(end)
        if end.next_arguments:
            return self._restart(end.next_arguments, end.event.unused)
        return self.recorder.stop([self.log.draft(event, end.payload)], unless_news=heeds_news)

    def _completed(self, end: Ending) -> ev.RunStopped:
        """Fill in the totals of the event with which the turn ends."""
        event, account = end.event, self.account
        event.time, event.difference = clock.now(), self.replay.difference
        event.executed, event.reused, event.kept = account.executed, account.reused, account.kept
        account.spent.put_in(event)
        event.for_parent = bool(self.history.created.parent and not self.parent)
        return self.log.completed(event)

    def _restart(self, arguments: Captured, unused: tuple[int, ...]) -> bool:
        """End this history and begin the next, under a new owner, in one commit.

        Gives False if there is news, which may have to carry over too.
        """
        history, log = self.history, self.log
        following = Appender(log.storage, log.run_id, refresh=False)
        following.payloads.stand_alone()
        drafts = [following.draft(self._next_beginning(unused), arguments)]
        carried: list[ev.Event] = []
        for signal in history.left_unread(unused):
            if start := history.joined_starts.get(signal.seq - 1):
                carried.append(start)
            carried.append(signal)
        for event in (*carried, *history.state.values()):
            copy = msgspec.structs.replace(event)
            if isinstance(copy, ev.StateSet):
                copy.place = None
            drafts.append(Draft(copy, following.payloads.adopt(log.payloads, event.payload or "")))
        if isinstance(history.restored, ev.RunRestored):
            drafts.append(Draft(ev.RunRestored()))
        owner = ownership.new_owner()
        drafts.append(Draft(ev.RunStarted(owner=owner, on_edit=self.replay.intent.on_edit)))
        try:
            if self.recorder.stop(drafts, unless_news=True):
                self.successor = owner
        finally:
            if not self.successor:
                ownership.release(owner)
        return bool(self.successor)

    def _next_beginning(self, unused: tuple[int, ...]) -> ev.RunRestarted:
        history, now = self.history, clock.now()
        created, expires = history.created, self.log.expiry("succeeded", now)
        expires.pop("audit", None)  # All histories are in one chain, which expires as a whole.
        due = filter(None, [history.earlier_due_at, *expires.values()])
        return ev.RunRestarted(
            time=now,
            run=created.run,
            workflow=history.workflow,
            # It is derived, so that a history which a restore has lost gets the same keys again.
            seed=sha256(f"{created.seed} restart".encode()).hexdigest()[:32],
            budget=history.budget,
            forked_from=created.forked_from,
            queue=created.queue,
            priority=created.priority,
            by=created.by,
            rule=ev.RULE,
            key=created.key,
            labels=created.labels,
            deadline=history.deadline,
            restarts=history.restarts + 1,
            first_call=history.next_call,
            spent=self.account.spent,
            by_model=history.by_model,
            setbacks=history.setbacks,
            handled_failures=history.handled_failures(unused),
            expires=expires,
            earlier_due_at=min(due, default=None),
        )

    def _finish(self) -> None:
        self.leave()
        self.runtime.renewer.remove(self.recorder)
        ownership.release(self.recorder.owner)
        self.is_scheduled, self._is_holding = True, False
        self.recorder.on_news = self.replay.wake = _ignore
        for timer in self._timers.values():
            timer.cancel()
        self._given_up.clear()
        if isinstance(self._end, Ending) and self._end.event.warm_in:
            self.recorder.apply_committed(self._hear, ())
            self.is_warm, self.log.news = True, []
        else:
            self.clear_away()
        if self.runtime.shares and not (self.parent or self.replay.intent.worker):
            self.runtime.rest()

    def clear_away(self) -> None:
        """Break the cycles, so that the history is freed now and not by the garbage collector."""
        self.is_warm = False
        self.drop()
        self.replay.tear_down()
        self.replay.live = None
        self.children.clear()
        self.replay.agent_calls.clear()
        del self.replay.main


def _ignore() -> None:
    pass
