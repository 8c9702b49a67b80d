"""OTLP/JSON with GenAI spans, as one document or as one to a line."""

from collections.abc import Iterator
from typing import Any

from wakelog.audit.records import Record
from wakelog.audit.trace import AGENT_COUNTS, Trace

_RESOURCES = ("resourceSpans", "batches", "resource_spans")
_SCOPES = ("scopeSpans", "instrumentationLibrarySpans", "scope_spans")
_MODEL_CALLS = ("chat", "generate_content", "text_completion")  # wrappers repeat their usage
_TOKENS = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}  # new and old


class Otlp:
    name = "otlp-genai"

    def recognises(self, trace: Trace) -> bool:
        return any(isinstance(r.get(key), list) for r in trace.first_records for key in _RESOURCES)

    def read(self, trace: Trace) -> None:
        self._trace, self._is_genai, self._last_error = trace, False, 0
        trace.counts = AGENT_COUNTS | {"spans": 0, "other_error_spans": 0}
        trace.each_record(self._export)
        if not self._is_genai:
            trace.limit("it has no GenAI spans, so it shows no tool calls")

    def _export(self, export: Record) -> None:
        spans = (
            (outer + inner + own, span)
            for outer, resource in _under(export, _RESOURCES)
            for inner, scope in _under(resource, _SCOPES)
            for own, span in _under(scope, ("spans",))
        )
        for path, span in sorted(spans, key=lambda pair: int(pair[1].get("endTimeUnixNano") or 0)):
            with self._trace.item():
                self._span(span, path)

    def _span(self, span: Record, path: str) -> None:
        trace, attributes = self._trace, _attributes(span)
        trace.count("spans")
        operation = attributes.get("gen_ai.operation.name")
        tool = attributes.get("gen_ai.tool.name")
        self._is_genai |= bool(operation or tool)
        name, error = str(span.get("name")), _error(span, attributes)
        if operation == "execute_tool" or (tool and not operation):
            id = trace.counts["spans"]  # a call's id may be missing, or be used again
            arguments = attributes.get("gen_ai.tool.call.arguments")
            target = arguments and (span.get("traceId"), arguments)
            # Exports come in any order, and a success that ended before an error did not mend it.
            ended, last = int(span.get("endTimeUnixNano") or 0), self._last_error
            self._last_error = last if error is None else max(last, ended)
            trace.call(id, str(tool or name), target)
            trace.result(id, error, path=path, proves_success=ended >= last)
            return
        key = (span.get("traceId"), name) if operation in _MODEL_CALLS else None
        if error is not None:
            trace.count("other_error_spans")
            trace.problem("api_error" if key else "agent_error", name, error, path=path, key=key)
        elif key:
            trace.success(key, "the model answered later", "model-answered-later", path)
        for new, old in _TOKENS.items() if key else ():
            used = attributes.get(f"gen_ai.usage.{new}", attributes.get(f"gen_ai.usage.{old}"))
            if used is not None:
                trace.count(new, int(used))


def _under(parent: Record, keys: tuple[str, ...]) -> Iterator[tuple[str, Record]]:
    for key in keys:
        for index, child in enumerate(parent.get(key) or ()):
            yield f".{key}[{index}]", child


def _attributes(holder: Record) -> dict[str, Any]:
    pairs = holder.get("attributes") or ()
    return {it["key"]: next(iter((it.get("value") or {}).values()), None) for it in pairs}


def _error(span: Record, attributes: dict[str, Any]) -> str | None:
    status = span.get("status") or {}
    if status.get("code") not in (2, "2", "STATUS_CODE_ERROR") and "error.type" not in attributes:
        return None
    raised = (_attributes(event).get("exception.message") for event in span.get("events") or ())
    said = [attributes.get("error.type"), status.get("message"), *raised]
    return ": ".join(dict.fromkeys(str(words) for words in said if words))
