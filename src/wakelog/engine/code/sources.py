"""The source of a module as it was when its functions were decorated. It may be edited mid-run."""

import functools
import inspect
import linecache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class _Loaded(NamedTuple):
    namespace_id: int
    spec_id: int  # a reload keeps the namespace and gets a new spec
    text: str


_by_file: dict[str, _Loaded] = {}
_by_function: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()


def underlying(function: Any) -> FunctionType | None:
    """The Python function under any decorators, partials and bound methods."""
    while True:
        function = inspect.unwrap(function)
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, FunctionType):
            return function
        else:
            call = inspect.getattr_static(type(function), "__call__", None)
            return call if isinstance(call, FunctionType) else None


def remember(decorated: Any) -> None:
    if function := underlying(decorated):
        # A function nested in another may be defined long after its module was loaded.
        text_of(function, module_is_loading="<locals>" not in function.__qualname__)


def text_of(function: FunctionType, *, module_is_loading: bool = False) -> str:
    """The text of the function's file or notebook cell; empty if there is none."""
    if function not in _by_function:
        file, namespace = function.__code__.co_filename, function.__globals__
        identity = id(namespace), id(namespace.get("__spec__"))
        loaded = _by_file.get(file)
        if module_is_loading or loaded is None or loaded[:2] != identity:
            if Path(file).is_file():  # linecache's check by size and time can miss a quick edit
                linecache.cache.pop(file, None)
            text = "".join(linecache.getlines(file, namespace))
            loaded = _by_file[file] = _Loaded(*identity, text)
        _by_function[function] = loaded.text
    return _by_function[function]
