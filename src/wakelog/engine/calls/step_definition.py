"""The `@step` decorator, and what happens when a step is called."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary

import msgspec

from wakelog.engine.archive.finding import Evidence, Source, read_sources
from wakelog.engine.calls import context
from wakelog.engine.calls.once import OnceRequest
from wakelog.engine.calls.steps import StepRequest
from wakelog.engine.code import sources
from wakelog.engine.code.digest import Fingerprint, fingerprint
from wakelog.engine.workflow.guard import unguarded
from wakelog.engine.workflow.replay import Replay, ask
from wakelog.model.durations import Duration, to_seconds
from wakelog.model.errors import UnstorableValue, UsageError
from wakelog.model.names import check_name
from wakelog.model.values import Classes, capture, capture_fields

P = ParamSpec("P")
T = TypeVar("T")
RetryOn: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]

_definitions: WeakKeyDictionary[Callable[..., Any], "Step"] = WeakKeyDictionary()


class Step:
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None,
        version: str | int | None,
        retries: int,
        retry_on: RetryOn | None,
        backoff_seconds: float,
        timeout_seconds: float | None,
        check: Callable[[Any], Any] | None,
        once: bool,
        reconcile: Callable[..., Any] | None,
        evidence: tuple[Source, ...],
        record_inputs: bool,
    ) -> None:
        if not callable(function):
            raise UsageError(f"@step takes a function, not {function!r}. Give options by name.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"{function.__name__} yields, but a step returns one value.")
        if name is None and not hasattr(function, "__qualname__"):
            raise UsageError(f"{function!r} has no name of its own, so its step needs name=.")
        self.function = function
        self.name = function.__qualname__ if name is None else check_name(name, "A step's name")
        self.version, self.retries, self._retry_on, self.check = version, retries, retry_on, check
        self.backoff_seconds, self.timeout_seconds = backoff_seconds, timeout_seconds
        self.once, self.record_inputs = once, record_inputs
        self.reconcile, self.evidence = reconcile, evidence
        self.traced = bool(evidence)
        self.is_async = inspect.iscoroutinefunction(function)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._names = tuple(self._signature.parameters)
        self._is_simple = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        # A default that cannot be stored, such as a client, is left to the function.
        self._defaults = {
            p.name: p.default
            for p in parameters
            if p.default is not p.empty and _storable(p.default)
        }
        sources.remember(function)

    def retries_on(self, error: Exception) -> bool:
        if isinstance(self._retry_on, type | tuple):
            return isinstance(error, self._retry_on)
        return self._retry_on is None or bool(self._retry_on(error))

    def request(self, replay: Replay, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
        if self._is_simple and not kwargs and len(args) == len(self._names):
            arguments = dict(zip(self._names, args, strict=True))
        else:
            try:
                given = self._defaults | self._signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{self.name}(): {error}") from None
            arguments = {name: given[name] for name in self._names if name in given}
        # Once per execution, not per process: a notebook may redefine a helper between runs.
        code: Fingerprint | None = replay.fingerprints.get(self)
        if code is None:
            code = replay.fingerprints[self] = fingerprint(self.function, self.version)
        if code.cells:
            arguments |= code.closure_values()
        captured = capture_fields(arguments, replay.classes, f"Step {self.name}")
        return (OnceRequest if self.once else StepRequest)(self, captured, code.digest)

    def as_declared(self, value: Any) -> Any:
        """JSON that a person typed, as the step's declared return type if it fits that."""
        try:
            declared = typing.get_type_hints(inspect.unwrap(self.function))["return"]
            if type(value) is dict and hasattr(declared, "model_validate"):
                return declared.model_validate(value)
            return msgspec.convert(value, declared)
        except (KeyError, NameError, TypeError, ValueError):
            return value

    def bind(self, arguments: dict[str, Any], function: Any) -> functools.partial[Any]:
        """The step's function, or its `reconcile`, ready to be called with what was captured."""
        if self._is_simple and tuple(arguments) == self._names:
            return functools.partial(function, *arguments.values())
        bound = self._signature.bind_partial()
        bound.arguments.update({name: arguments[name] for name in self._names if name in arguments})
        bound.apply_defaults()
        return functools.partial(function, *bound.args, **bound.kwargs)

    async def call_made_outside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop = asyncio._get_running_loop()
        if type(loop) is Replay:
            return await ask(unguarded(self.request)(loop, args, kwargs))
        if self.once and context.in_recorded_step():
            raise UsageError(
                f"{self.name} is a once step, so it cannot be called inside another step, where "
                "nothing would record it. Call it from the workflow."
            )
        with context.unrecorded():
            if self.is_async:
                return await self.function(*args, **kwargs)
            result = await asyncio.to_thread(self.function, *args, **kwargs)
            return await result if inspect.iscoroutine(result) else result


def _storable(value: Any) -> bool:
    try:
        capture(value, Classes(), "")
    except UnstorableValue:
        return False
    return True


def _wrap(function: Callable[..., Any], **options: Any) -> Callable[..., Coroutine[Any, Any, Any]]:
    definition = Step(function, **options)

    @functools.wraps(function)
    @unguarded
    def call(*args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        loop = asyncio._get_running_loop()
        if type(loop) is Replay:
            coroutine = ask(definition.request(loop, args, kwargs))
        else:
            coroutine = definition.call_made_outside(args, kwargs)
        coroutine.__qualname__ = definition.name  # type: ignore[attr-defined]  # for warnings
        return coroutine

    _definitions[call] = definition
    return call


def definition_of(function: Callable[..., Any]) -> Step:
    """The step that `function` is, or would be under a bare `@step`."""
    if function in _definitions:
        return _definitions[function]
    wrapped = step(function)
    return _definitions[wrapped]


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
    evidence: Evidence | None = None,
    record_inputs: bool = True,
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
    evidence: Evidence | None = None,
    record_inputs: bool = True,
) -> Any:
    """Mark a `def` or `async def` function as a step: its result is recorded and then reused.

    Args:
        name: What the record calls it. Defaults to the function's `__qualname__`.
        version: Stands in for the step's code in matching, so only changing this re-runs it.
        retries: How many more attempts follow a failed or refused one.
        retry_on: The exception classes worth a retry, or a test for them. Defaults to any.
        backoff: The pause before the first retry. It doubles each time, up to a minute.
        timeout: The limit on one attempt. A `def` step cannot be stopped; its retry waits.
        check: Sees each result, and raises `Refusal` to have it done again.
        once: Never run it twice without proof, in the form of `NotDone`, or a person's word.
        reconcile: For a `once` step in doubt. Takes the same arguments, and returns the result or
            raises `NotDone`.
        evidence: Paths or globs to copy after every attempt, whatever came of it.
        record_inputs: With False, only the digest of its arguments is kept.
    """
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
        evidence=read_sources(evidence, "A step's evidence="),
        record_inputs=bool(record_inputs),
    )
    return decorate if function is None else decorate(function)
