"""Naming the branches of a `parallel`, so that they find their records in any order."""

import inspect
from hashlib import sha256
from typing import Any

import msgspec

from wakelog.engine.workflow.replay import ask
from wakelog.engine.workflow.request import Request
from wakelog.model.errors import UnstorableValue
from wakelog.model.secrets import mask
from wakelog.model.values import Classes, capture_fields, preview
from wakelog.model.values.display import arguments_preview


class Name(msgspec.Struct):
    key: str | None  # None means by position
    label: str | None  # None if the branch is a single call, which speaks for itself
    call: Request | None = None  # if the branch is just this call


def _key(*words: str) -> str:
    # A digest, because the path is kept for good and the user's data is not.
    return sha256(" ".join(words).encode()).hexdigest()[:12]


def _call_in(awaitable: Any) -> Request | None:
    if getattr(awaitable, "cr_code", None) is ask.__code__ and awaitable.cr_frame:
        request: Request = awaitable.cr_frame.f_locals["request"]
        return request
    return None


def by_key(value: Any, awaitable: Any, classes: Classes) -> Name:
    try:
        captured = capture_fields({"key": value}, classes, "")
    except UnstorableValue:
        return Name(None, type(value).__name__, _call_in(awaitable))
    tree = captured.tree["key"]
    label = mask(tree)[:80] if isinstance(tree, str) else preview(tree)
    return Name(_key(captured.digest()), label, _call_in(awaitable))


def by_call(awaitable: Any, classes: Classes) -> Name:
    call = _call_in(awaitable)
    if isinstance(request := call or getattr(awaitable, "request", None), Request):  # an approval
        return Name(_key(request.kind, request.name, request.digest), None, call)
    if not inspect.iscoroutine(awaitable) or awaitable.cr_frame is None:
        return Name(None, None)
    found = inspect.getargvalues(awaitable.cr_frame)
    names = [name for name in (*found.args, found.varargs, found.keywords) if name in found.locals]
    try:
        arguments = capture_fields({str(n): found.locals[str(n)] for n in names}, classes, "")
    except UnstorableValue:
        return Name(None, f"{awaitable.__name__}(…)")
    label = f"{awaitable.__name__}({arguments_preview(arguments.tree)})"
    return Name(_key(awaitable.__qualname__, arguments.digest()), label)


def numbered(names: list[Name]) -> list[str]:
    """One distinct path segment for each name."""
    seen: dict[str, int] = {}
    segments = []
    for position, name in enumerate(names):
        if (key := name.key) is None:
            segments.append(f"@{position}")
        else:
            count = seen[key] = seen.get(key, 0) + 1
            segments.append(key if count == 1 else f"{key}.{count}")
    return segments
