"""A step's fingerprint: the digest of its code, and the closure cells that count as arguments."""

import dataclasses
import datetime
import dis
import enum
import functools
from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha256
from pathlib import PurePath
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple
from uuid import UUID

from wakelog.engine.code import sources, syntax

_IMMUTABLE_TYPES = (str, int, float, bool, complex, bytes, range, type(None), Decimal, UUID)
_IMMUTABLE_BASES = (enum.Enum, PurePath, datetime.date, datetime.time, datetime.timedelta)


class Fingerprint(NamedTuple):
    digest: str
    cells: dict[str, CellType]

    def closure_values(self) -> dict[str, Any]:
        """Keyed apart from the real arguments, by a prefix that no parameter can have."""
        values = ((name, _contents(cell)) for name, cell in self.cells.items())
        return {f"^{name}": value for name, value in values if _is_immutable(value)}


def fingerprint(decorated: Any, version: str | float | None) -> Fingerprint:
    walk = _Walk()
    walk.add(decorated)
    texts = walk.texts if version is None else [f"version {version}"]
    return Fingerprint(sha256(ascii(texts).encode()).hexdigest()[:16], walk.cells)


class _Walk:
    """Collects a function, the same-file helpers that it reaches, and the assignments they use."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.cells: dict[str, CellType] = {}
        self._namespace: dict[str, Any] | None = None
        self._seen: set[object] = set()

    def add(self, decorated: Any) -> None:
        if isinstance(decorated, functools.partial):
            for key, value in (*enumerate(decorated.args), *decorated.keywords.items()):
                self._add_cell(str(key), CellType(value))
        function = sources.underlying(decorated)
        if function is None or function in self._seen:
            return
        if self._namespace is None:
            self._namespace = function.__globals__
        elif function.__globals__ is not self._namespace:
            return
        self._seen.add(function)
        code, module = function.__code__, syntax.parse(sources.text_of(function))
        piece = module.function(code) or _bytecode(code)
        self.texts.append(piece.text)
        self._follow(piece.uses - set(code.co_freevars), module)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if isinstance(value := _contents(cell), FunctionType):
                self.add(value)
            elif name not in _rebound(code):  # a counter that the step keeps is state, not input
                self._add_cell(name, cell)

    def _add_cell(self, name: str, cell: CellType) -> None:
        while self.cells.setdefault(name, cell) is not cell:
            name += "'"

    def _follow(self, names: frozenset[str], module: syntax.Module) -> None:
        assert self._namespace is not None
        for name in sorted(names):
            if name in self._seen:
                continue
            self._seen.add(name)
            pieces, value = module.definitions(name), self._namespace.get(name)
            for piece in pieces:
                self.texts.append(piece.text)
                self._follow(piece.uses, module)
            # In a notebook the definition is in another cell, so only the object can be had.
            if not pieces and isinstance(value, FunctionType):
                self.add(value)
            elif not pieces and type(value) is str and "__file__" not in self._namespace:
                self.texts.append(f"{name} = {value}")


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return cell


def _is_immutable(value: Any) -> bool:
    if type(value) in _IMMUTABLE_TYPES or isinstance(value, _IMMUTABLE_BASES):
        return True
    if type(value) in (tuple, frozenset) or (
        isinstance(value, tuple) and hasattr(value, "_fields")
    ):
        return all(map(_is_immutable, value))
    parameters = getattr(type(value), "__dataclass_params__", None)
    return bool(parameters and parameters.frozen) and all(
        _is_immutable(getattr(value, field.name)) for field in dataclasses.fields(value)
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


@functools.lru_cache(maxsize=1024)
def _rebound(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in _instructions(code) if i.opname == "STORE_DEREF")


def _bytecode(code: CodeType) -> syntax.Piece:
    instructions = [i for i in _instructions(code) if i.opname != "NOP"]
    text = " ".join(f"{i.opname} {_constant(i.argval)}" for i in instructions)
    return syntax.Piece(
        text, frozenset(i.argval for i in instructions if i.opname == "LOAD_GLOBAL")
    )


def _constant(value: Any) -> str:
    if isinstance(value, frozenset):  # its order changes from process to process
        return ascii(sorted(map(_constant, value)))
    return "code" if isinstance(value, CodeType) else ascii(value)
