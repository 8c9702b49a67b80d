"""The two decorators, `@step` and `@workflow`, and what happens when a step is called."""

import asyncio
import contextlib
import functools
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload
from weakref import ReferenceType, WeakKeyDictionary, ref

from wakelog.engine.calls import context
from wakelog.engine.calls.step_call import StepCall
from wakelog.engine.calls.steps import DeclaredAt, RetryOn, Step
from wakelog.engine.replay import hooks
from wakelog.engine.replay.definition import Guard, Workflow
from wakelog.engine.replay.guard import is_library, place, running_loop, unguarded
from wakelog.engine.replay.replay import Replay, ask
from wakelog.hosting import origins
from wakelog.identity.depends import Variable, listed
from wakelog.model.durations import Duration, to_seconds
from wakelog.model.errors import NondeterminismError, UsageError
from wakelog.model.events import OnEdit, RequestsMode
from wakelog.model.names import check_name, read_requests_mode
from wakelog.model.retention import Retention
from wakelog.reads import observing

if TYPE_CHECKING:
    from wakelog.engine.calls.attachments import Evidence, EvidencePath

P = ParamSpec("P")
T = TypeVar("T")
_Ignorable: TypeAlias = str | os.PathLike[str] | Variable
Ignore: TypeAlias = _Ignorable | Iterable[_Ignorable]

_PLAIN = "wakelog.sync"

# Each function keeps its own step alive. If this did, a step whose closure leads back to its
# function would never be freed, nor would anything else that the closure holds.
_definitions: WeakKeyDictionary[Callable[..., Any], ReferenceType[Step]] = WeakKeyDictionary()


async def _call_made_outside(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    loop = asyncio._get_running_loop()
    if type(loop) is Replay:
        return await ask(unguarded(lambda: StepCall(step, loop, args, kwargs))())
    # The call may have been made in the body, and run in a thread.
    with outside_a_workflow(step) as stub:
        if stub:
            return await step.stubbed(stub, args, kwargs)
        if step.is_async:
            return await step.function(*args, **kwargs)
        result = await asyncio.to_thread(step.function, *args, **kwargs)
        return await result if inspect.iscoroutine(result) else result


@contextlib.contextmanager
def outside_a_workflow(step: Step) -> Iterator[Callable[..., Any] | None]:
    """Let a step run with no record of its own, unless that would lose one. Gives a test's stub."""
    _refuse_in_thread_of_body(step)
    if step.once and (context.in_recorded_step() or origins.attempt_of_thread()):
        raise UsageError(
            f"{step.name} is a once step, so it cannot be called inside another step, where "
            "nothing would record it. Call it from the workflow."
        )
    sandbox = (call := context.recording_call()) and call.turn.runtime.sandbox
    stub = sandbox.stub_for(step.name) if sandbox else None
    if not stub and step.ignored and (footprint := observing.footprint()):
        footprint.ignored.append(step.ignored)
    with context.unrecorded(step):
        yield stub


def _refuse_in_thread_of_body(step: Step) -> None:
    origin = origins.attempt_of_thread()
    if origin is None and step.once and _a_body_waits_for_a_thread():
        origin = origins.Body()  # This thread is older than the run, as those of a shared pool are.
    if isinstance(origin, origins.Body) and not context.in_recorded_step():
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = next((frame for frame in frames if not is_library(frame)), None)
        where = f"{place(own.f_code.co_filename, own.f_lineno)}: " if own else ""
        refusal = NondeterminismError(
            f"{where}step {step.name} is called from a thread or process that the workflow's body "
            "started, where nothing would record it. Use wakelog.sync.Executor in place of a "
            "pool, or wakelog.parallel, to run calls side by side."
        )
        origin.refuse(refusal)


def _a_body_waits_for_a_thread() -> bool:
    for top in sys._current_frames().values():
        if top.f_globals.get("__name__") in ("threading", "queue"):
            for frame, _ in traceback.walk_stack(top):
                is_plain_body = frame.f_globals.get("__name__") == f"{_PLAIN}.bridge"
                if is_plain_body or frame.f_code is Replay.drain.__code__:
                    return True
    return False


def _wrap(function: Callable[..., Any], **options: Any) -> Callable[..., Coroutine[Any, Any, Any]]:
    definition = Step(function, **options)
    if definition.once:
        from wakelog.engine.calls.once import OncePolicy

        definition.policy = OncePolicy
    elif definition.cache_seconds:
        from wakelog.engine.calls.cached import CachePolicy

        definition.policy = CachePolicy

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        loop = running_loop()
        if type(loop) is Replay:
            # This is `unguarded`, written out because every step pays for each call on the way.
            if hook := loop.active_hook and hooks.current():
                hooks.install(None)
            try:
                coroutine = ask(StepCall(definition, loop, args, kwargs))
            finally:
                if hook:
                    hooks.install(hook)
        else:
            _refuse_in_thread_of_body(definition)
            context.note_call(coroutine := _call_made_outside(definition, args, kwargs))
        coroutine.__qualname__ = definition.name  # type: ignore[attr-defined]  # for warnings
        return coroutine

    register(call, definition)
    return call


def register(call: Callable[..., Any], definition: Step) -> None:
    """Note that calling a function is to call this step, which the function has to hold."""
    _definitions[call] = ref(definition)


def is_step(function: object) -> bool:
    return inspect.isfunction(function) and function in _definitions


def definition_of(function: Callable[..., Any]) -> Step:
    """Give the step that `function` is, or would be under a bare `@step`."""
    wrapped = function if function in _definitions else step(function)
    definition = _definitions[wrapped]()
    assert definition
    return definition


def steps_named(name: str) -> list[Step]:
    """List the steps of this name that this process has loaded."""
    loaded = dict.fromkeys(reference() for reference in list(_definitions.values()))
    return [
        definition
        for definition in loaded
        if definition and definition.name == name and not definition.answer_type
    ]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Callable[P, Coroutine[Any, Any, T]]: ...


@overload
def step(
    function: Callable[P, Coroutine[Any, Any, T]], /
) -> Callable[P, Coroutine[Any, Any, T]]: ...
@overload
def step(function: Callable[P, T], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
@overload
def step(
    *,
    name: str | None = None,
    version: str | int | None = None,
    retries: int = 0,
    retry_on: RetryOn | None = None,
    backoff: Duration = 0.5,
    timeout: Duration | None = None,
    check: Callable[[Any], Any] | None = None,
    once: bool = False,
    reconcile: Callable[..., Any] | None = None,
    evidence: "Evidence | None" = None,
    record_inputs: bool = True,
    depends: Any = None,
    ignore: Ignore = (),
    cache: bool | Duration = False,
    limit: str | None = None,
    requests: RequestsMode | None = None,
) -> _Decorator: ...
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: str | int | None = None,
    retries: int = 0,
    retry_on: RetryOn | None = None,
    backoff: Duration = 0.5,
    timeout: Duration | None = None,
    check: Callable[[Any], Any] | None = None,
    once: bool = False,
    reconcile: Callable[..., Any] | None = None,
    evidence: "Evidence | None" = None,
    record_inputs: bool = True,
    depends: Any = None,
    ignore: Ignore = (),
    cache: bool | Duration = False,
    limit: str | None = None,
    requests: RequestsMode | None = None,
) -> Any:
    """Mark a `def` or `async def` function as a step: its result is recorded and then reused.

    A method, a partial or a callable object can be a step too. A `def` step runs in a thread. In
    the async form a call gives a coroutine, so a `def` step calls another with `asyncio.run`, and a
    call that is never awaited gets a warning. Outside a workflow, or inside another step, the call
    runs the function with no record, retry or check. A `once` step cannot be called inside a step.

    Args:
        name: What the record calls it. Defaults to the function's `__qualname__`.
        version: Stands in for the step's code in matching, so only changing this re-runs it.
        retries: How many more attempts follow a failed or refused one.
        retry_on: The exception classes worth a retry, or a test for them. Defaults to any but a
            model provider's refusal of the request itself, such as a 400.
        backoff: The pause before the first retry. It doubles each time, with jitter, up to a
            minute. An exception's `retry_after` or a response's Retry-After extends it, up to a
            week.
        timeout: The limit on one attempt. A `def` step cannot be stopped: its thread holds no slot
            and records only what it spends, and a retry in that process waits for it.
        check: Sees each result, and raises `Refusal` to have it done again.
        once: Never run it twice without proof, in the form of `NotDone`, or a person's word.
        reconcile: For a `once` step in doubt. Takes the same arguments, and returns the result or
            raises `NotDone`.
        evidence: Paths or globs to copy after every attempt, whatever came of it.
        record_inputs: With False, only the digest of its arguments is kept.
        depends: What counts as its code besides all that it is seen to reach and read, such as what
            a subprocess reads: a `Path` to a file, folder or glob, `wakelog.env("NAME")`, a
            function or class, or any other value.
        ignore: What does not count: the name of a parameter such as a client, which is then not
            recorded either, a `Path` to a file, folder or glob, or `wakelog.env("NAME")`.
        cache: Use the result of the same call in any run of the store. A duration limits its age.
        limit: The name of a limit that all processes share, set by the policies `limit.NAME.*`.
        requests: What is done with its requests to models. "reuse" records them and answers a
            repeated one from the record, "record" only records them, "usage" keeps only what they
            cost, and "off" leaves them unseen. Defaults to the store's policy `requests`.
    """
    cache_seconds = _cache_seconds(cache)
    if once and cache_seconds:
        raise UsageError(
            "A step cannot have both once and cache: another run's effect is not this one's."
        )
    if reconcile is not None and not (once and callable(reconcile)):
        raise UsageError("reconcile takes a function, and goes with once=True.")
    if type(retries) is not int or retries < 0:
        raise UsageError(f"A step's retries must be a whole number from 0, not {retries!r}.")
    if not isinstance(version, str | int | float | None):
        raise UsageError(f"A step's version is text or a number, not {version!r}.")
    if check is not None and not callable(check):
        raise UsageError(f"A step's check is a function of its result, not {check!r}.")
    if isinstance(retry_on, list):
        retry_on = tuple(retry_on)
    classes = retry_on if isinstance(retry_on, tuple) else (retry_on,)
    is_test = retry_on is None or (callable(retry_on) and not isinstance(retry_on, type))
    if not is_test and not all(isinstance(c, type) and issubclass(c, Exception) for c in classes):
        raise UsageError(f"retry_on takes exception classes or a function, not {retry_on!r}.")
    timeout_seconds = None if timeout is None else to_seconds(timeout, "A step's timeout")
    if timeout_seconds == 0:
        raise UsageError("A step's timeout must be more than zero. Leave it out for no limit.")
    caller = sys._getframe(1)
    if caller.f_back and caller.f_globals.get("__name__") == f"{_PLAIN}.decorators":
        caller = caller.f_back
    decorate = functools.partial(
        _wrap,
        name=name,
        version=version,
        retries=retries,
        retry_on=retry_on,
        backoff_seconds=to_seconds(backoff, "A step's backoff"),
        timeout_seconds=timeout_seconds,
        check=check,
        once=bool(once),
        reconcile=reconcile,
        evidence=_paths_in(evidence, "A step's evidence="),
        record_inputs=bool(record_inputs),
        depends=listed(depends),
        ignore=listed(ignore),
        cache_seconds=cache_seconds,
        limit=None if limit is None else check_name(limit, "A step's limit is a name, which"),
        requests=None if requests is None else read_requests_mode(requests, "A step's requests"),
        home=DeclaredAt(str(caller.f_globals.get("__name__")), caller.f_code.co_filename),
    )
    return decorate if function is None else decorate(function)


def _cache_seconds(cache: bool | Duration | None) -> float:
    if cache is None or isinstance(cache, bool):
        return math.inf if cache else 0
    if not (seconds := to_seconds(cache, "A step's cache")):
        raise UsageError("A step's cache must last more than zero. Leave it out for none.")
    return seconds


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, T]], /) -> Workflow[P, T]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    goal: str | None = None,
    guard: Guard = True,
    evidence: "Evidence | None" = None,
    retention: Retention | None = None,
    on_edit: OnEdit | None = None,
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Workflow[P, T]]: ...
def workflow(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    goal: str | None = None,
    guard: Guard = True,
    evidence: "Evidence | None" = None,
    retention: Retention | None = None,
    on_edit: OnEdit | None = None,
) -> Any:
    """Mark an async function as a workflow. Its body is replayed, so all I/O goes in steps.

    `goal` says what its runs are for. `guard=False` lets the body read the clock and draw random
    numbers, and spares CPU-heavy bodies the cost of being watched; "strict" refuses network and
    subprocess I/O too. `on_edit` is what to do at an edit when the caller does not say.
    `evidence` lists paths or globs to copy whenever a run stops. `retention` overrides the store's,
    as in {"trace": "7 days"}.
    """
    decorate = functools.partial(
        Workflow,
        name=name,
        goal=goal,
        guard=guard,
        on_edit=on_edit,
        evidence_copier=_copier_of(evidence),
        retention=retention,
    )
    return decorate if function is None else decorate(function)


def _paths_in(evidence: "Evidence | None", what: str) -> "tuple[EvidencePath, ...]":
    if evidence is None:
        return ()
    from wakelog.engine.calls.attachments import read_sources

    return read_sources(evidence, what)


def _copier_of(evidence: "Evidence | None") -> Callable[[Any], Any] | None:
    if not (sources := _paths_in(evidence, "A workflow's evidence=")):
        return None
    from wakelog.engine.calls.attachments import WorkflowEvidence

    return functools.partial(WorkflowEvidence, sources=sources)
