"""From a Python value to a JSON tree."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec

from wakelog.model.errors import UnstorableValue, summarize
from wakelog.model.values import objects, scalars
from wakelog.model.values.classes import CONVERTERS, Classes
from wakelog.model.values.paths import Trouble

MAX_DEPTH = 200
MAX_BYTES = 1 << 30
_MAX_CAUSES = 10

to_json = msgspec.json.Encoder().encode
_to_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Captured:
    """A value as it was at one moment."""

    __slots__ = ("_matching_tree", "json", "tree")

    def __init__(self, tree: Any, matching_tree: Any = None) -> None:
        self.tree = tree
        self.json = to_json(tree)
        self._matching_tree = tree if matching_tree is None else matching_tree

    def digest(self) -> str:
        """Equal for equal values of equal types, whatever their dict and set order."""
        return sha256(_to_sorted_json(self._matching_tree)).hexdigest()


def capture(value: Any, classes: Classes, owner: object, root: str = "result") -> Captured:
    """Capture a value. `owner` and `root` say whose it is and what it is called, for errors."""
    try:
        return _within_limit(Captured(_Encoder(classes).encode(value, 0)))
    except (Trouble, RecursionError) as trouble:
        raise _refusal(trouble, owner, root) from None


def capture_fields(values: Mapping[str, Any], classes: Classes, owner: object) -> Captured:
    """Capture named arguments, for storing and for matching against a record."""
    encoder = _Encoder(classes)
    try:
        tree = encoder.fields(values, 0)
        matching = _Encoder(None).fields(values, 0) if encoder.has_incidentals else None
        return _within_limit(Captured(tree, matching))
    except (Trouble, RecursionError) as trouble:
        raise _refusal(trouble, owner, "") from None


def same_value(one: Any, other: Any, classes: Classes) -> bool:
    """Whether two storable values match, by the rule for arguments."""
    first, second = (capture_fields({"v": value}, classes, "") for value in (one, other))
    return first.digest() == second.digest()


def _within_limit(captured: Captured) -> Captured:
    if len(captured.json) > MAX_BYTES:
        raise Trouble("it is larger than 1 GiB. Write it to a file and pass the path")
    return captured


_TOO_DEEP = f"it contains itself or is nested more than {MAX_DEPTH} deep"


def _refusal(error: Trouble | RecursionError, owner: object, root: str) -> UnstorableValue:
    trouble = error if isinstance(error, Trouble) else Trouble(_TOO_DEEP)
    where = trouble.path(root) or "its arguments"
    return UnstorableValue(f"{owner}: cannot store {where}: {trouble.why}.")


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class _Encoder:
    """With no `classes`, leaves out what matching ignores: modules, tracebacks and key order."""

    __slots__ = ("classes", "has_incidentals")

    def __init__(self, classes: Classes | None) -> None:
        self.classes = classes
        self.has_incidentals = False

    def encode(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_utf8(value):
                return value
        elif cls is int:
            if -(2**63) <= value < 2**63:
                return value
        elif value is None or cls is bool or (cls is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise Trouble(_TOO_DEEP)
        if cls is dict:
            return self._dict(value, depth + 1)
        if cls is list:
            return self._items(value, depth + 1)
        if cls is set or cls is frozenset:
            members = sorted(self._items(value, depth + 1), key=_to_sorted_json)
            return {"$": cls.__name__, "v": members}
        if reduction := scalars.BY_TYPE.get(cls):
            try:
                reduced = reduction.reduce(value)
            except ValueError as error:
                raise Trouble(str(error)) from None
            return {"$": reduction.tag, "v": self.encode(reduced, depth)}
        return self._object(value, cls, depth + 1)

    def fields(self, values: Mapping[str, Any], depth: int) -> dict[str, Any]:
        tree = {}
        for name, value in values.items():
            try:
                tree[name] = self.encode(value, depth)
            except Trouble as trouble:
                raise trouble.at_field(name) from None
        return tree

    def _items(self, values: Any, depth: int) -> list[Any]:
        tree: list[Any] = []
        try:
            for value in values:
                tree.append(self.encode(value, depth))
        except Trouble as trouble:
            raise trouble.at_key(len(tree)) from None
        return tree

    def _dict(self, values: dict[Any, Any], depth: int) -> Any:
        key = None
        try:
            for key in values:
                if type(key) is not str or key == "$" or not (key.isascii() or _is_utf8(key)):
                    break
            else:
                tree = {}
                for key, value in values.items():
                    is_text = type(value) is str and value.isascii()  # the commonest case
                    tree[key] = value if is_text else self.encode(value, depth)
                return tree
            pairs = []
            for key, value in values.items():
                pairs.append([self.encode(key, depth), self.encode(value, depth)])
        except Trouble as trouble:
            raise trouble.at_key(key) from None
        self.has_incidentals = True
        return {"$": "dict", "v": pairs if self.classes else sorted(pairs, key=_to_sorted_json)}

    def _object(self, value: Any, cls: type, depth: int) -> dict[str, Any]:
        self.has_incidentals = True
        name = self.classes.name(cls) if self.classes else cls.__qualname__
        if converter := CONVERTERS.get(cls):
            try:
                reduced = converter.encode(value)
            except Exception as error:
                raise Trouble(f"its registered encoder raised {summarize(error)}") from None
            return {"$": "registered", "class": name, "v": self.encode(reduced, depth)}
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return {"$": "enum", "class": name, "v": member}
        if isinstance(value, BaseException):
            return self._exception(value, name, depth)
        if objects.is_model(cls):
            return {"$": "model", "class": name, **self._model(value, depth)}
        if dataclasses.is_dataclass(cls):
            return {"$": "dataclass", "class": name, **self._dataclass(value, depth)}
        if objects.is_named_tuple(cls):
            return {"$": "namedtuple", "class": name, "v": self.fields(value._asdict(), depth)}
        raise Trouble(
            f"{cls.__qualname__} is not a type that wakelog stores. "
            "Convert it, or add it with wakelog.register()"
        )

    def _dataclass(self, value: Any, depth: int) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        tree = {"v": self.fields({name: getattr(value, name) for name in names}, depth)}
        # What __post_init__ set must come back too, since it does not run again.
        others = {
            name: item
            for name, item in getattr(value, "__dict__", {}).items()
            if name not in names and not hasattr(type(value), name) and name != "__orig_class__"
        }
        return tree | {"attributes": self.fields(others, depth)} if others else tree

    def _model(self, value: Any, depth: int) -> dict[str, Any]:
        cls, fields, adapted = type(value), {}, []
        for name in cls.model_fields:
            if name in vars(value):
                try:
                    fields[name] = self.encode(vars(value)[name], depth)
                except Trouble as trouble:
                    dumped = _dump_if_lossless(cls, name, vars(value)[name])
                    if dumped is None:
                        raise trouble.at_field(name) from None
                    fields[name] = self.encode(dumped, depth)
                    adapted.append(name)
        optional = {
            "unset": sorted(fields.keys() - value.model_fields_set) or None,
            "adapted": adapted or None,
            "extra": value.__pydantic_extra__,
            "private": value.__pydantic_private__,
        }
        present = {key: item for key, item in optional.items() if item is not None}
        return {"v": fields, **self.fields(present, depth)}

    def _exception(
        self, error: BaseException, name: str, depth: int, causes: int = _MAX_CAUSES
    ) -> dict[str, Any]:
        """Never refused: a failure must be recorded, so what cannot be stored is left out."""
        args, attributes = objects.exception_state(error)
        tree: dict[str, Any] = {"$": "exception", "class": name, "v": [], "attributes": {}}
        for arg in args:
            try:
                tree["v"].append(self.encode(arg, depth))
            except Trouble:
                tree["v"].append(self.encode(repr(arg), 0))
        for key, value in attributes.items():
            try:
                tree["attributes"][key] = self.encode(value, depth)
            except Trouble:
                continue
        if self.classes:
            tree["summary"] = self.encode(summarize(error), 0)
            if (cause := error.__cause__) and causes:
                cause_name = self.classes.name(type(cause))
                tree["cause"] = self._exception(cause, cause_name, depth, causes - 1)
        return tree


def _dump_if_lossless(cls: type, name: str, value: Any) -> Any:
    try:
        adapter = objects.field_adapter(cls, name)
        dumped = adapter.dump_python(value, mode="json", warnings="error")
        back = adapter.validate_python(dumped)
        return dumped if type(back) is type(value) and back == value else None
    except Exception:
        return None
