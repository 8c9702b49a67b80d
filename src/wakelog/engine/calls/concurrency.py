"""`parallel`, `pipeline` and `race`.

Each opens a group of branches that share one ordinal of their parent and are joined together. A
branch is named after its key or its call, and not its position, so that it finds its records
however the others are reordered.
"""

import asyncio
import gc
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypeVar, overload

import msgspec

from wakelog.engine.live.call import Call
from wakelog.engine.live.slots import Limit
from wakelog.engine.replay import reuse
from wakelog.engine.replay.branch import Branch
from wakelog.engine.replay.guard import unguarded
from wakelog.engine.replay.loop import BranchTask
from wakelog.engine.replay.replay import Replay, ask, current_branch, current_replay
from wakelog.engine.replay.request import Request
from wakelog.model import events as ev
from wakelog.model.errors import UnstorableValue, UsageError
from wakelog.model.history import CallRecord
from wakelog.model.secrets import mask
from wakelog.model.values import Captured, capture_fields, preview
from wakelog.model.values.display import arguments_preview


class Name(msgspec.Struct):
    """What a branch is called, in its path and for people."""

    key: str | None  # None means by position
    label: str | None  # None if the branch is a single call, which speaks for itself
    call: Request | None = None  # if the branch is just this call


def _key(*words: str) -> str:
    # A digest, because the path is kept for good and the user's data is not.
    return sha256(" ".join(words).encode()).hexdigest()[:12]


def _call_in(awaitable: Any) -> Request | None:
    if getattr(awaitable, "cr_code", None) is ask.__code__:
        # Asking for its frame's locals would double its size, and a fan-out has very many.
        for held in gc.get_referents(awaitable):
            if isinstance(held, Request):
                return held
    return None


def _captured(values: dict[str, Any], replay: Replay) -> Captured | None:
    """Capture values for a branch's name. Gives None if the run's rule could not store them."""
    try:
        captured = capture_fields(values, replay.classes, "", replay.shapes)
    except UnstorableValue:
        return None
    return captured if captured.contents.rule <= replay.history.created.rule else None


def by_key(value: Any, awaitable: Any, replay: Replay) -> Name:
    if not (captured := _captured({"key": value}, replay)):
        return Name(None, type(value).__name__, _call_in(awaitable))
    tree = captured.tree["key"]
    label = mask(tree)[:80] if isinstance(tree, str) else preview(tree)
    return Name(_key(captured.digest()), label, _call_in(awaitable))


class Called(NamedTuple):
    """A function of the user's with its arguments, by name, as a branch is to call it."""

    name: str
    qualname: str
    arguments: dict[str, Any]


def _called_by(awaitable: Any) -> Called | None:
    if hasattr(awaitable, "as_called"):  # a plain function
        called: Called | None = awaitable.as_called()
        return called
    if not inspect.iscoroutine(awaitable) or awaitable.cr_frame is None:
        return None
    found = inspect.getargvalues(awaitable.cr_frame)
    names = (*found.args, found.varargs, found.keywords)
    arguments = {name: found.locals[name] for name in names if name and name in found.locals}
    return Called(awaitable.__name__, awaitable.__qualname__, arguments)


def by_call(awaitable: Any, replay: Replay) -> Name:
    call = _call_in(awaitable)
    if isinstance(request := call or getattr(awaitable, "request", None), Request):  # an approval
        return Name(_key(request.kind, request.name, request.digest), None, call)
    if (called := _called_by(awaitable)) is None:
        return Name(None, None)
    names = list(called.arguments)
    if replay.shapes:  # neither a parameter that is new to the run, nor a method's object
        added = replay.shapes.added(f"async {called.qualname}()", tuple(names))
        names = [name for name in names if name not in added]
        names = names[1:] if names[1:] and names[0] in ("self", "cls") else names
    if not (arguments := _captured({name: called.arguments[name] for name in names}, replay)):
        return Name(None, f"{called.name}(…)")
    label = f"{called.name}({arguments_preview(arguments.tree)})"
    return Name(_key(called.qualname, arguments.digest()), label)


T = TypeVar("T")


class _Drop(Call):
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

    def advance(self) -> None:
        calls = tuple(record.start.call for record in self._records)
        event = ev.CallsSuperseded(calls=calls, why="no longer asked for", join=self._address)
        self.answer(event, None)


class _LoneCall:
    """Stands in for the task, and the future, of a branch that is a single call.

    Most branches are, and there is no user code in them that would need a real one.
    """

    __slots__ = ("_error", "_group", "_request", "_value", "branch")

    def __init__(self, group: "Group", request: Request, branch: Branch) -> None:
        self._group, self.branch = group, branch
        self._request: Request | None = request  # until it is done, to free its memory
        group.replay.submit(request, None, branch, self)

    def done(self) -> bool:
        return self._request is None

    def set_result(self, _: None) -> None:
        request, self._request = self._request, None
        assert request
        self._value = request.value
        self._error = asyncio.CancelledError() if request.withdrawn else request.error
        self._group.task_ended(self)

    def cancel(self) -> None:
        if self._request:
            self._group.replay.withdraw(self._request)
            self.set_result(None)

    def result(self) -> Any:
        self._group.parent.join(self.branch)
        if self._error is not None:
            raise self._error
        return self._value


class Group:
    """The branches of one `parallel`, `pipeline`, `race` or executor, with their tasks."""

    def __init__(
        self, replay: Replay, awaitables: Iterable[Any] = (), names: Sequence[Name] = ()
    ) -> None:
        self.replay, self.parent = replay, current_branch(replay)
        self.ordinal, self._first_mark = self.parent.take_ordinal(), self.parent.mark
        self.awaitables = list(awaitables)
        self.tasks: dict[int, BranchTask | _LoneCall] = {}
        self.first_done: BranchTask | _LoneCall | None = None
        self._lone_calls = [name.call for name in names]
        self._unfinished = 0
        self._changed: asyncio.Future[None] | None = None
        self._wakes_for_each = False
        recorded = self.parent.recorded
        self._recorded = recorded.groups.get(self.ordinal, {}) if recorded else {}
        if recorded:
            here = recorded.at(self.ordinal)
            replay.return_signals_of(each for each in here if each.start.seq <= self._first_mark)
        self._key_counts: dict[str, int] = {}
        self.segments: list[str] = []
        self.branches: list[Branch] = []
        for name in names:
            self.add(name)

    def add(self, name: Name) -> Branch:
        """Add a branch. Equal names are numbered, so that each has a path segment of its own."""
        index = len(self.branches)
        if (key := name.key) is None:
            segment = f"@{index}"
        else:
            count = self._key_counts[key] = self._key_counts.get(key, 0) + 1
            segment = key if count == 1 else f"{key}.{count}"
        path, position = f"{self.ordinal}:{segment}", (self.ordinal, index)
        branch = Branch(self._recorded.get(segment), self.parent, path, position)
        branch.label = name.label
        self.segments.append(segment)
        self.branches.append(branch)
        return branch

    def drop(self) -> _Drop | None:
        """Ask for the removal of what was recorded here and is not named now."""
        recorded, mark = self.parent.recorded, self._first_mark
        if recorded is None:
            return None
        group = recorded.groups.get(self.ordinal, {})
        address = f"{self.parent.path}/{self.ordinal}"
        raised = self.replay.history.raised_joins.get(address, 0)
        records = [
            record
            for name in group.keys() - set(self.segments)
            for record in group[name].latest()
            # What follows the join may have seen one that `at=` has superseded since.
            if record.superseded is None or record.start.seq > max(mark, raised)
        ]
        if (call := recorded.calls.get(self.ordinal)) and call.superseded is None:
            records.append(call)
        if all(record.start.seq <= mark for record in records):
            if raised <= mark:
                return None
            records = []
        request = _Drop(address, records)
        self.replay.submit(request, self.ordinal, self.parent)
        return request

    async def dropped(self) -> None:
        """Ask for that removal, and wait until it is recorded."""
        if drop := self.drop():
            try:
                await drop.future
            except asyncio.CancelledError:
                self.replay.withdraw(drop)
                raise

    @unguarded
    def start(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            awaitable, branch = self.awaitables[index], self.branches[index]
            request = self._lone_calls[index]
            self.awaitables[index] = self._lone_calls[index] = None
            self._unfinished += 1
            if request and not request.settles_before_cancel:
                awaitable.close()
                self.tasks[index] = _LoneCall(self, request, branch)
            else:
                coroutine = awaitable if inspect.iscoroutine(awaitable) else _await(awaitable)
                task = self.tasks[index] = self.replay.spawn(coroutine, branch)
                asyncio.Task.add_done_callback(task, self.task_ended)

    def task_ended(self, task: BranchTask | _LoneCall) -> None:
        self._unfinished -= 1
        self.first_done = self.first_done or task
        if self._wakes_for_each or not self._unfinished:
            self._wake()

    def _wake(self, _: object = None) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def next_done(self, or_else: asyncio.Future[None] | None = None) -> None:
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


def close_unstarted(awaitables: Iterable[Any]) -> None:
    """Spare the user a "never awaited" warning for calls that rightly never start."""
    for awaitable in awaitables:
        if inspect.iscoroutine(awaitable):
            awaitable.close()


@unguarded
def open_group(what: str, awaitables: list[Any], keys: list[Any] | None = None) -> Group:
    replay = current_replay(what)
    for awaitable in awaitables:
        if not inspect.isawaitable(awaitable):
            raise UsageError(
                f"{what} takes calls that have not been awaited, such as step(x), "
                f"but was given a {type(awaitable).__name__}."
            )
    if keys is None:
        names = [by_call(awaitable, replay) for awaitable in awaitables]
    else:
        names = [by_key(k, a, replay) for k, a in zip(keys, awaitables, strict=True)]
    return Group(replay, awaitables, names)


K = TypeVar("K")
Errors = Literal["raise", "return"]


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
        group = open_group(what, awaitables, keys)
    except BaseException:
        close_unstarted(awaitables)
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
        if drop and drop.future.cancelled():
            group.replay.withdraw(drop)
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

    At most `limit` steps and children are under way at once, at any depth. Every branch is left to
    finish. Failures are then raised as an ExceptionGroup, or with `errors="return"` come back as
    values.
    """
    if isinstance(calls, Mapping):
        results = await _run_all("parallel()", calls.values(), list(calls), limit, errors)
        return dict(zip(calls, results, strict=True))
    if inspect.isawaitable(calls):
        close_unstarted([calls, limit, errors])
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


class _Winner(Call):
    """Records who has won a race.

    It is made after the winner's calls, so it is reused only with them.
    """

    kind = "race"

    def advance(self) -> None:
        self.turn.record_start(self)
        self.succeed(self.arguments.tree["winner"])


def _recorded_winner(group: Group) -> int | None:
    recorded = group.parent.recorded
    record = recorded and recorded.calls.get(group.ordinal + 1)
    if not record or record.superseded or record.start.kind != "race":
        return None
    tree = group.replay.log.payloads.read(record.start.payload)
    if record.start.seq <= group.parent.mark or tree["contestants"] != sorted(group.segments):
        return None
    return group.segments.index(tree["winner"])


def _records_in(branch: Branch) -> Iterable[CallRecord]:
    return branch.recorded.since() if branch.recorded else ()


def _may_have_acted(record: CallRecord) -> bool:
    return record.may_have_acted or record.start.child is not None


async def race(*calls: Awaitable[T]) -> tuple[int, T]:
    """Give the index and result of the first call to finish, or raise its exception.

    The other calls are cancelled.
    """
    try:
        if not calls:
            raise UsageError("race() needs at least one call.")
        group = open_group("race()", list(calls))
    except BaseException:
        close_unstarted(calls)
        raise
    replay, drop, known = group.replay, group.drop(), _recorded_winner(group)
    try:
        if known is not None:
            # A loser is replayed only to see that it still makes the effects that it has made.
            has_acted = [
                any(map(_may_have_acted, _records_in(branch))) for branch in group.branches
            ]
            group.start(index for index in range(len(calls)) if index == known or has_acted[index])
            caught_up = replay.caught_up()
            while not (group.tasks[known].done() or caught_up.done()):
                await group.next_done(or_else=caught_up)
        if known is not None and group.tasks[known].done():
            group.first_done = group.tasks[known]
        elif group.first_done is None:
            group.start([index for index in range(len(calls)) if index not in group.tasks])
            await group.next_done()
    finally:
        close_unstarted(call for index, call in enumerate(calls) if index not in group.tasks)
        await group.cancel_the_rest()
    index, winner = next(item for item in group.tasks.items() if item[1] is group.first_done)
    for branch in group.branches:
        for record in _records_in(branch):
            if not _may_have_acted(record):
                replay.visit(record)
    for task in group.tasks.values():
        if isinstance(task, asyncio.Task) and task is not winner and not task.cancelled():
            asyncio.Task.exception(task)  # a loser's failure is nobody's to handle
    if drop:
        await drop.future
    group.parent.join(winner.branch)
    arguments = {"contestants": sorted(group.segments), "winner": group.segments[index]}
    await ask(_Winner("race", Captured(arguments)))
    return index, winner.result()
