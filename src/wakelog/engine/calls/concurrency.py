"""`parallel`, `pipeline` and `race`: named branches that share one ordinal of their parent."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, overload

from wakelog.engine.calls import naming
from wakelog.engine.calls.timers import succeed
from wakelog.engine.execution import Execution
from wakelog.engine.slots import Limit
from wakelog.engine.workflow import reuse
from wakelog.engine.workflow.branch import Branch
from wakelog.engine.workflow.guard import unguarded
from wakelog.engine.workflow.loop import BranchTask
from wakelog.engine.workflow.replay import Replay, ask, current_branch, current_replay
from wakelog.engine.workflow.request import Request
from wakelog.model import events as ev
from wakelog.model.errors import UsageError
from wakelog.model.history import CallRecord
from wakelog.model.values import Captured

K = TypeVar("K")
T = TypeVar("T")
Errors = Literal["raise", "return"]


class _Drop(Request):
    """Supersedes the recorded branches that a group no longer names, and raises the join's mark."""

    kind = "race"  # never written: it has no record of its own

    def __init__(self, address: str, records: list[CallRecord]) -> None:
        super().__init__("parallel", Captured({}))
        self._address, self._records = address, records

    def match(self, replay: Replay) -> None:
        if not self._records:
            return replay.offer(self, replay.history.raised_joins[self._address])
        first = min(self._records, key=lambda record: record.start.call)
        why = f"{first} is no longer asked for with those arguments"
        reuse.differs(self, ev.Difference(why, first.start.call))
        return replay.unanswered.append(self)

    def launch(self, live: Execution) -> None:
        calls = tuple(record.start.call for record in self._records)
        event = ev.CallsSuperseded(calls=calls, why="no longer asked for", join=self._address)
        live.ledger.add(event, then=lambda: live.replay.offer(self, event.seq))
        self.answered = True
        live.finished(self)


class _Group:
    def __init__(self, replay: Replay, awaitables: list[Any], names: list[naming.Name]) -> None:
        self.replay, self.parent = replay, current_branch(replay)
        self.ordinal = self.parent.take_ordinal()
        self.awaitables, self.segments = awaitables, naming.numbered(names)
        self.tasks: dict[int, BranchTask] = {}
        self.first_done: BranchTask | None = None
        self._unfinished = 0
        self._changed: asyncio.Future[None] | None = None
        self._wakes_for_each = False
        recorded = self.parent.recorded.groups.get(self.ordinal, {}) if self.parent.recorded else {}
        self.branches = []
        for index, (segment, name) in enumerate(zip(self.segments, names, strict=True)):
            path, position = f"{self.ordinal}:{segment}", (self.ordinal, index)
            branch = Branch(recorded.get(segment), self.parent, path, position)
            branch.label = name.label
            self.branches.append(branch)

    def drop(self) -> _Drop | None:
        """Ask for the removal of what was recorded here and is not named now."""
        recorded, mark = self.parent.recorded, self.parent.mark
        if recorded is None:
            return None
        group = recorded.groups.get(self.ordinal, {})
        records = [r for name in group.keys() - set(self.segments) for r in group[name].since()]
        if (call := recorded.calls.get(self.ordinal)) and call.superseded is None:
            records.append(call)
        address = f"{self.parent.path}/{self.ordinal}"
        if all(record.start.seq <= mark for record in records):
            if self.replay.history.raised_joins.get(address, 0) <= mark:
                return None
            records = []
        request = _Drop(address, records)
        self.replay.submit(request, self.ordinal)
        return request

    @unguarded
    def start(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            awaitable = self.awaitables[index]
            coroutine = awaitable if inspect.iscoroutine(awaitable) else _await(awaitable)
            guarded = getattr(coroutine, "cr_code", None) is not ask.__code__
            task = self.tasks[index] = self.replay.spawn(coroutine, self.branches[index], guarded)
            asyncio.Task.add_done_callback(task, self._task_ended)
            self._unfinished += 1

    def _task_ended(self, task: BranchTask) -> None:
        self._unfinished -= 1
        self.first_done = self.first_done or task
        if self._wakes_for_each or not self._unfinished:
            self._wake()

    def _wake(self, _: object = None) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def any_done(self, or_else: asyncio.Future[None] | None = None) -> None:
        if self.first_done is None:
            self._wakes_for_each, self._changed = True, self.replay.create_future()
            if or_else:
                or_else.add_done_callback(self._wake)
            await self._changed
            if or_else:
                or_else.remove_done_callback(self._wake)

    async def all_done(self) -> None:
        self._wakes_for_each = False
        if self._unfinished:
            self._changed = self.replay.create_future()
            await self._changed

    async def cancel_the_rest(self) -> None:
        for task in self.tasks.values():
            task.cancel()
        await self.all_done()

    @unguarded
    def outcomes(self) -> tuple[list[Any], list[BaseException]]:
        """Join every branch, and give their results, with each failure in its place and apart."""
        results: list[Any] = []
        errors: list[BaseException] = []
        for task in self.tasks.values():
            try:
                results.append(task.result())
            except (Exception, asyncio.CancelledError) as error:
                results.append(error)
                errors.append(error)
        return results, errors


async def _await(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _close(awaitables: Iterable[Any]) -> None:
    """Spare the user a "never awaited" warning for calls that rightly never start."""
    for awaitable in awaitables:
        if inspect.iscoroutine(awaitable):
            awaitable.close()


@unguarded
def _group(what: str, awaitables: list[Any], keys: list[Any] | None = None) -> _Group:
    replay = current_replay(what)
    for awaitable in awaitables:
        if not inspect.isawaitable(awaitable):
            raise UsageError(
                f"{what} takes calls that have not been awaited, such as step(x), "
                f"but was given a {type(awaitable).__name__}."
            )
    if keys is None:
        names = [naming.by_call(awaitable, replay.classes) for awaitable in awaitables]
    else:
        names = [naming.by_value(key, replay.classes) for key in keys]
    return _Group(replay, awaitables, names)


async def _run_all(
    what: str, calls: Iterable[Any], keys: list[Any] | None, limit: int | None, errors: Errors
) -> list[Any]:
    awaitables: list[Any] = []
    try:
        awaitables.extend(calls)
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"The limit of {what} must be a whole number from 1, not {limit!r}.")
        if errors not in ("raise", "return"):
            raise UsageError(f'errors must be "raise" or "return", not {errors!r}.')
        group = _group(what, awaitables, keys)
    except BaseException:
        _close(awaitables)
        raise
    limits = (*group.parent.limits, Limit(limit)) if limit else group.parent.limits
    for branch in group.branches:
        branch.join_ordinal, branch.limits = group.ordinal, limits
    drop = group.drop()
    group.start(range(len(awaitables)))
    try:
        if drop:
            await drop.future
        await group.all_done()
    except asyncio.CancelledError:
        await group.cancel_the_rest()
        group.outcomes()
        raise
    results, failures = group.outcomes()
    if failures and errors == "raise":
        raise BaseExceptionGroup(f"{len(failures)} of {len(results)} branches failed", failures)
    return results


@overload
async def parallel(  # type: ignore[overload-overlap]
    calls: Mapping[K, Awaitable[T]], limit: int | None = None, errors: Literal["raise"] = "raise"
) -> dict[K, T]: ...
@overload
async def parallel(  # type: ignore[overload-overlap]
    calls: Mapping[K, Awaitable[T]], limit: int | None = None, *, errors: Errors
) -> dict[K, T | Exception]: ...
@overload
async def parallel(
    calls: Iterable[Awaitable[T]], limit: int | None = None, errors: Literal["raise"] = "raise"
) -> list[T]: ...
@overload
async def parallel(
    calls: Iterable[Awaitable[T]], limit: int | None = None, *, errors: Errors
) -> list[T | Exception]: ...
async def parallel(calls: Any, limit: int | None = None, errors: Errors = "raise") -> Any:
    """Run calls side by side. Awaitables give a list in their order, and a mapping gives a dict.

    At most `limit` live calls are under way at once. Every branch is left to finish; then failures
    are raised as an ExceptionGroup, or with `errors="return"` come back as values.
    """
    if isinstance(calls, Mapping):
        results = await _run_all("parallel()", calls.values(), list(calls), limit, errors)
        return dict(zip(calls, results, strict=True))
    if inspect.isawaitable(calls):
        _close([calls, limit, errors])
        raise UsageError("parallel() takes its calls in one list: parallel([a(), b()]).")
    return await _run_all("parallel()", calls, None, limit, errors)


async def pipeline(
    items: Iterable[Any],
    *stages: Callable[[Any], Any],
    limit: int | None = None,
    errors: Errors = "raise",
) -> list[Any]:
    """Pass each item through the stages, each on its own branch, with no barrier between stages."""

    async def flow(value: Any) -> Any:
        for stage in stages:
            value = stage(value)
            if inspect.isawaitable(value):
                value = await value
        return value

    items = list(items)
    return await _run_all("pipeline()", map(flow, items), items, limit, errors)


class _Winner(Request):
    """Made once the race is decided, so the mark rule ties it to the winner's calls."""

    kind = "race"

    def launch(self, live: Execution) -> None:
        live.ledger.begin(self)
        succeed(self, live, self.arguments.tree["winner"])


def _recorded_winner(group: _Group) -> int | None:
    recorded = group.parent.recorded
    record = recorded and recorded.calls.get(group.ordinal + 1)
    if not record or record.superseded or record.start.kind != "race":
        return None
    tree = group.replay.log.payloads.read(record.start.payload)
    if record.start.seq <= group.parent.mark or tree["contestants"] != sorted(group.segments):
        return None
    return group.segments.index(tree["winner"])


async def race(*calls: Awaitable[T]) -> tuple[int, T]:
    """The index and result of the first call to finish, or its exception. Cancels the rest."""
    try:
        if not calls:
            raise UsageError("race() needs at least one call.")
        group = _group("race()", list(calls))
    except BaseException:
        _close(calls)
        raise
    replay, drop, known = group.replay, group.drop(), _recorded_winner(group)
    try:
        if known is not None:
            group.start([known])
            await group.any_done(or_else=replay.caught_up())
        if group.first_done is None:
            group.start(index for index in range(len(calls)) if index != known)
            await group.any_done()
    finally:
        _close(call for index, call in enumerate(calls) if index not in group.tasks)
        await group.cancel_the_rest()
    index, winner = next(item for item in group.tasks.items() if item[1] is group.first_done)
    for branch in group.branches:
        replay.visit(branch.recorded.since() if branch.recorded else ())
    for task in group.tasks.values():
        if task is not winner and not task.cancelled():
            asyncio.Task.exception(task)  # a loser's failure is nobody's to handle
    if drop:
        await drop.future
    group.parent.join(winner.branch)
    arguments = {"contestants": sorted(group.segments), "winner": group.segments[index]}
    await ask(_Winner("race", Captured(arguments)))
    return index, winner.result()
