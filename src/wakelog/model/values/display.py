"""Showing stored values without the classes that they came from."""

import json
import re
from typing import Any

from wakelog.model.chain import valid_text
from wakelog.model.values.scalars import BY_TAG


def plain(tree: Any) -> Any:
    """The nearest strict JSON: records become objects, collections arrays, and scalars text."""
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: plain(item) for key, item in tree.items()}
    try:
        return _plain_tagged(tree, plain(tree.get("v")))
    except (LookupError, TypeError, ValueError):  # cut off, for a preview
        return "…"


def _plain_tagged(tree: dict[str, Any], body: Any) -> Any:
    match tree["$"]:
        case "dict" | "OrderedDict":
            return {key if isinstance(key, str) else json.dumps(key): item for key, item in body}
        case "int" if len(body) < 3000:  # JSON readers refuse far longer numbers
            return int(body, 16)
        case "str":
            return BY_TAG["str"].restore(body)
        case "timedelta":
            return BY_TAG["timedelta"].restore(body).total_seconds()
        case "datetime" | "time" if isinstance(body, list):
            return f"{body[0]} {body[1]}"
        case "timezone":
            return f"UTC{body[0] / 3600:+g}"
        case "deque":
            return body[0]
        case "defaultdict":
            return body[1]
        case "exception":
            return plain(tree["summary"])
        case _:
            return body


def preview(value: Any, width: int = 60) -> str:
    """A plain value on one short line."""
    text = valid_text(json.dumps(_head(value, width), ensure_ascii=False))
    return text if len(text) <= width else text[: width - 1] + "…"


def _head(value: Any, size: int) -> Any:
    """As much of `value` as `size` characters could show."""
    if isinstance(value, dict):
        return {key: _head(value[key], size) for key, _ in zip(value, range(size), strict=False)}
    if isinstance(value, list):
        return [_head(item, size) for item in value[:size]]
    return value[:size] if isinstance(value, str) else value


def arguments_preview(arguments: dict[str, Any], width: int = 60) -> str:
    """Plain arguments as they might be typed in a call, sharing about `width` characters."""
    each = max(16, width // max(1, len(arguments)))
    text = ", ".join(preview(value, each) for value in arguments.values())
    return text if len(text) <= width else text[: width - 1] + "…"


_TOKEN = re.compile(rb'"(?:[^"\\]|\\u....|\\[^u])*"?|[^"]', re.DOTALL)


def close_json(start: bytes) -> bytes:
    """The start of a JSON text, cut back to where it can end, with its brackets closed."""
    start = start.decode(errors="ignore").encode()
    closers, best, is_key = b"", b"null", False
    for token in _TOKEN.finditer(start):
        text, head = token[0], token[0][:1]
        if head in b"[{":
            closers = (b"]" if head == b"[" else b"}") + closers
        elif head in b"]}":
            closers = closers[1:]
        if head in b"[{]}":
            best = start[: token.end()] + closers
        elif head == b",":
            best = start[: token.start()] + closers
        elif head == b'"' and not re.fullmatch(rb'"(?:[^"\\]|\\.)*"', text):
            return best if is_key else start[: token.end()] + b'"' + closers
        if head in b"[{,:":
            is_key = head != b":" and closers.startswith(b"}")
    return best
