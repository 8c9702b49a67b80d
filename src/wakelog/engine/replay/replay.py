"""Driving a workflow against its record.

`advance` hands back one outcome at a time, lowest sequence number first, and lets the workflow run
to a standstill after each. Reused outcomes are older than live ones, so one heap orders both, and a
replay meets them just as the first execution did. Calls that the record cannot answer are only put
in line: an execution launches them, and a plan lists them.
"""

import asyncio
import contextlib
import functools
import heapq
import itertools
from collections.abc import Iterable
from typing import Any

from wakelog.engine.journal.log import RunLog
from wakelog.engine.replay import guard, hooks, reuse
from wakelog.engine.replay.branch import Branch, Failures, arrange, merge
from wakelog.engine.replay.definition import Workflow
from wakelog.engine.replay.guard import BodyIo
from wakelog.engine.replay.intent import Intent
from wakelog.engine.replay.loop import WorkflowLoop
from wakelog.engine.replay.request import Request
from wakelog.hosting import origins
from wakelog.model import events as ev
from wakelog.model.errors import NondeterminismError, UnreadableValue, UsageError
from wakelog.model.history import CallRecord
from wakelog.model.values import Captured, Classes, Shapes, rebuild
from wakelog.model.values.long_lists import LongLists


class Replay(WorkflowLoop):
    """One execution of a workflow's code, with the record that answers its calls."""

    def __init__(self, log: RunLog, workflow: Workflow[..., Any], intent: Intent) -> None:
        self._refuses_io = intent.family.is_plan or workflow.guard == "strict"
        io_hook = guard.hook_for(workflow.module, only_io=True) if self._refuses_io else None
        super().__init__(guard.hook_for(workflow.module) if workflow.guard else io_hook, io_hook)
        self.log, self.history, self.intent = log, log.history, intent
        self.classes = Classes(workflow.namespace, self.history.modules)
        self.live: Any = None  # the turn that drives it; a plan has none
        self.shapes = Shapes(self.history.shapes) if self.history.created.rule > 1 else None
        self.lists = LongLists(self.classes, self.shapes) if self.shapes else None
        self.workflow = workflow
        self.subjects: dict[object, Any] = {}  # the code of the steps called so far
        self.agent_calls: list[Any] = []  # to find a call by its answer

        # For whoever drives the replay to take away.
        self.unanswered: list[Request] = []
        self.withdrawn: list[Request] = []
        self.held: list[Request] = []
        self.to_record: list[tuple[ev.Event, Captured | None]] = []  # draws and outputs
        self.state_to_correct: dict[str, tuple[ev.Event, Captured]] = {}

        self.reused: list[tuple[str, CallRecord]] = []  # steps, with their run's id
        self.kept = 0  # of those, the results of older code
        self.newly_kept: dict[tuple[str, int], str] = {}  # what their journals do not yet say
        self.finished = False  # the workflow returned or raised, before any teardown
        self.next_arguments: Captured | None = None  # or it asked for a restart, with these
        self.visited: set[int] = set()
        self._occurrences = reuse.Occurrences(self.history, self.visited)
        self.signals_to_return: list[int] = []  # the outdated calls that hold them
        self.difference: ev.Difference | None = None  # the first
        self.obstacle: str | None = None  # why the run must block before anything more runs
        self.failure_calls: dict[int, tuple[BaseException, int]] = {}  # by id of the exception
        self.steps_after_failures: list[tuple[int, Failures]] = []

        self._asked: list[Request] = []
        self._answers: list[tuple[int, int, Request]] = []
        self._tiebreak = itertools.count()
        self._handed_back = self.create_future()  # for the requests that never have to wait
        self._handed_back.set_result(None)
        self._catching_up: list[asyncio.Future[None]] = []

        tree = log.payloads.read(self.history.arguments)
        arguments = rebuild(tree, self.classes, f"Run {log.run_id}", "arguments")
        root = Branch(arrange(self.history))
        root.gates = intent.parent.gates if intent.parent else ()
        self.main = self.spawn(workflow.start(arguments), root)
        self.has_begun = False

    @functools.cached_property
    def depth(self) -> int:
        """How many runs are above it."""
        row = self.history.created.parent and self.log.storage.journal.row(self.log.run_id)
        return len(self.log.storage.ancestors(row)) if row else 0

    def submit(
        self,
        request: Request,
        ordinal: int | None = None,
        branch: Branch | None = None,
        future: Any = None,
    ) -> asyncio.Future[None]:
        """Give a request its address, and put it in line to be matched. Gives its future."""
        # Without helper calls, since each costs a turn of the guard's hook.
        request.branch = branch = branch or self.branch or current_branch(self)
        if ordinal is None:
            ordinal = branch.next_ordinal
            branch.next_ordinal += 1
        request.ordinal = ordinal
        if branch.failures is not None:
            request.follows = branch.failures
        request.future = future or asyncio.Future(loop=self)
        if not self.closing:
            self._asked += (request,)
        return request.future

    def answer_at_once(self, request: Request, branch: Branch) -> bool:
        """Hand a step its recorded result where it asks, with no future and no turn of the loop.

        The caller has seen that no other task can move. If no older outcome is waiting either, this
        is the one that `advance` would hand back next, so the order of a replay is the same.
        """
        record = branch.recorded and branch.recorded.calls.get(branch.next_ordinal)
        if not (record and type(record.outcome) is ev.CallSucceeded and branch.failures is None):
            return False
        seq = record.outcome.seq
        if self._asked or (self._answers and self._answers[0][0] < seq):
            return False
        if self.obstacle or self.refusal or self.next_arguments or self.closing or self.main.done():
            return False
        request.branch, request.ordinal = branch, branch.next_ordinal
        if hook := self.active_hook and hooks.current():  # It would only slow the engine down.
            hooks.install(None)
        try:
            if reuse.matching_record(request, self) is not record or request.outdated:
                return False
            request.record, request.number = record, record.start.call
            if not self._read_outcome(request):
                return False
            self.visit(record)
        except Exception:
            # This is the workflow's stack, where a storage error would pass for the step's failure.
            # `advance` will meet the same error, outside the workflow.
            request.record = request.number = None
            return False
        finally:
            if hook:
                hooks.install(hook)
        request.occurrence, request.future = record.start.occurrence, self._handed_back
        request.answered = request.reused = True
        self.idle_rounds = 0
        branch.next_ordinal, branch.mark = branch.next_ordinal + 1, max(branch.mark, seq)
        return True

    def withdraw(self, request: Request) -> None:
        request.withdrawn = True
        if not self.closing:
            self.withdrawn.append(request)
            # Even a cancelled child may have completed steps.
            may_clean_up = request.follows is not None and request.kind == "child"
            if may_clean_up and request.number and request.future.cancelled():
                self.steps_after_failures.append((request.number, request.follows))

    def hold_cancellation(self, request: Request) -> bool:
        """Hold a call's cancellation back if the call must be settled first, and give whether it
        is.

        The call is then handed back once it is settled, or at the place where it was the last time.
        """
        if not request.settles_before_cancel:
            return False
        replayed = request.record if request in self.unanswered else None
        if replayed and replayed.state == "cancelled" and replayed.released_seq:
            self.unanswered.remove(request)
            request.answered = True
            self.offer(request, replayed.released_seq)
        # One that is not on record as given up was being held when the run stopped.
        elif (replayed and not replayed.was_given_up) or request.is_unsettled():
            self.held.append(request)
        else:
            return False
        return True

    def caught_up(self) -> asyncio.Future[None]:
        """Give a future that is done once the record has no more outcomes to hand back."""
        self._catching_up.append(self.create_future())
        return self._catching_up[-1]

    def offer(self, request: Request, outcome: ev.Event | int) -> None:
        """Put a committed outcome in line to be handed back, given its event or that one's seq."""
        seq = outcome if isinstance(outcome, int) else outcome.seq
        heapq.heappush(self._answers, (seq, next(self._tiebreak), request))

    def advance(self) -> None:
        """Run the workflow and hand back outcomes, until it ends or needs a live call."""
        if not self.has_begun:  # any sooner, and none of its records would look matched
            self.has_begun = True
            self.intent.family.join(self.log, self.visited, is_live=self.live is not None)
        if self.ready or self._answers or self._asked or self._catching_up:
            self.as_running(self._advance)
        else:
            self._advance()  # no workflow code will run

    def _advance(self) -> None:
        while self.obstacle is None:
            if self.ready:
                self.drain()
            if self.main.done() or self.next_arguments:
                self.finished = True
                return
            if self._asked:
                asked, self._asked = self._asked, []
                for request in asked:
                    if not request.withdrawn:
                        request.match(self)
            if self._answers:
                seq, _, request = heapq.heappop(self._answers)
                self._hand_back(request, seq)
            elif self._catching_up:
                for future in self._catching_up:
                    if not future.done():
                        future.set_result(None)
                self._catching_up.clear()
            else:
                if self.unanswered:
                    self._review_unanswered()
                return

    def match(self, request: Request) -> None:
        record = reuse.matching_record(request, self)
        if record is None:
            self.unanswered.append(request)
            return
        self.visit(record)
        request.occurrence = record.start.occurrence
        if record.outcome and not request.recheck(self, record):
            self.unanswered.append(request)
            return
        request.record, request.number = record, record.start.call
        if record.outcome:
            self.answer_from_record(request)
        else:
            unfinished = f"the {request.kind} has not finished"
            request.why = "it is tried again" if record.last_failure else unfinished
            self.unanswered.append(request)

    def visit(self, record: CallRecord) -> None:
        self.visited.add(record.start.call)
        self._occurrences.taken.add((record.start.name, record.arguments, record.start.occurrence))

    def return_signals_of(self, outdated: Iterable[CallRecord]) -> None:
        """Have the `receive` calls among these superseded.

        A mark is enough to keep a record from being reused, but leaves it holding its signal.
        """
        if self.history.inbox.sent:
            self.signals_to_return += [
                record.start.call for record in outdated if getattr(record.outcome, "signal", None)
            ]

    def answer_from_record(self, request: Request) -> None:
        assert request.record and request.record.outcome
        request.answered = request.reused = True
        request.value = _UNREAD
        self.offer(request, request.record.outcome.seq)

    def _hand_back(self, request: Request, seq: int) -> None:
        if request.future.done():  # cancelled meanwhile
            return
        if request.value is _UNREAD and not self._read_outcome(request):
            return
        branch, number = request.branch, request.number
        if seq > branch.mark:
            branch.mark = seq
        if number and request.error is not None:
            self.failure_calls[id(request.error)] = request.error, number
            branch.failures = merge(branch.failures, number)
        elif number and request.follows is not None:
            is_done = request.kind == "step" and self.history.calls[number].state != "cancelled"
            if is_done or request.kind == "child":
                self.steps_after_failures.append((number, request.follows))
        request.future.set_result(None)

    def _read_outcome(self, request: Request) -> bool:
        """Decode a recorded outcome.

        That is done late, as the workflow may only just define its class.
        """
        record = request.record
        assert record and record.outcome
        tree = self.log.payloads.read(record.outcome.payload)
        try:
            if record.state == "failed":
                request.error = rebuild(tree["error"], self.classes, request, "error")
            else:
                request.value = rebuild(tree, self.classes, request)
                if isinstance(record.outcome, ev.CallResolved):
                    request.value = request.from_operator(request.value)
        except UnreadableValue as error:
            self.obstacle = f"{error} Or resume with --at {request.number} to run the call again."
            return False
        if request.kind == "step":
            self.reused.append((self.log.run_id, record))
            if request.outdated:
                self.kept += 1
            if request.outdated != record.outdated:
                self.newly_kept[self.log.run_id, record.start.call] = request.outdated
        return True

    def _review_unanswered(self) -> None:
        # Only now, because replay itself cancels calls that never got to start the first time.
        if self.withdrawn:
            self.unanswered = [request for request in self.unanswered if not request.withdrawn]
        self._occurrences.assign(self.unanswered)
        if self.history.earlier_work and (
            differences := [request.difference for request in self.unanswered if request.difference]
        ):
            self.meet(min(differences, key=lambda difference: difference.call or float("inf")))

    def meet(self, difference: ev.Difference) -> None:
        """Note a difference between the code and the record, which blocks unless work may be
        redone.
        """
        if self.intent.redoes_work:
            self.difference = self.difference or difference
        else:
            self.difference = difference
            self.obstacle = (
                f"The code no longer matches the record: {difference.why}. "
                "Restore the old code, or resume the run to redo the work from there."
            )

    def meet_io(self, io: BodyIo) -> None:
        if self._refuses_io:
            self.intent.family.unplanned = self.intent.family.unplanned or str(io)
            self.refuse(NondeterminismError(f"{io}. Move it into a step."))
        elif self.live:
            text = f"{io}, so every resume does it again. Move it into a step."
            self.live.warn("io", text, io.file, io.line)

    def before_file_change(self, path: str, *, with_contents: bool) -> None:
        """Hear that the workflow's body is about to write or delete a file."""
        if self.live:
            self.live.changes.before_change(path, with_contents=with_contents)

    def unused(self) -> list[CallRecord]:
        """List the current records that no call of this replay has matched."""
        calls, visited = self.history.calls, self.visited
        unmatched = [record for number, record in calls.items() if number not in visited]
        return [record for record in unmatched if record.superseded is None]


_UNREAD = object()


def current_replay(what: str) -> Replay:
    loop = asyncio._get_running_loop()
    if type(loop) is not Replay:
        if isinstance(origin := origins.attempt_of_thread(), origins.Body):
            refusal = NondeterminismError(
                f"{what} is run in a thread that the workflow's body started, where nothing would "
                "record it. Use wakelog.sync.Executor in place of a pool, or wakelog.parallel, to "
                "run calls side by side."
            )
            origin.refuse(refusal)
        raise UsageError(
            f"{what} works only in the body of a workflow that a store is running, "
            "not in a step or outside a run."
        )
    return loop


def current_branch(replay: Replay) -> Branch:
    if replay.branch is None:
        raise UsageError("In a workflow, make tasks with asyncio.create_task, not asyncio.Task.")
    return replay.branch


async def ask(request: Request) -> Any:
    """Make a call and give its outcome. This is the coroutine that the user gets for any call."""
    loop = guard.running_loop()
    replay = loop if type(loop) is Replay else current_replay(request.name)
    branch = replay.branch
    if (
        branch
        and branch.recorded
        and request.kind == "step"
        and replay.is_last_to_run
        and not replay.ready
        and replay.answer_at_once(request, branch)
    ):
        return request.value
    try:
        await replay.submit(request)
    except asyncio.CancelledError:
        is_begun = request.number and request.future.cancelled() and not replay.closing
        if is_begun and replay.hold_cancellation(request):
            await _settled(request, replay)
        else:
            replay.withdraw(request)
        raise
    if request.error is not None:
        raise request.error
    return request.value


async def _settled(request: Request, replay: Replay) -> None:
    """Hold the cancellation back, so that the workflow cannot go on past an effect in doubt."""
    request.is_held = True
    while not replay.closing:
        request.future = replay.create_future()
        with contextlib.suppress(asyncio.CancelledError):
            return await request.future
    return None
