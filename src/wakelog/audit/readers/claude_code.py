"""Claude Code: session transcripts, and the stream or JSON output of a headless run."""

import re
from typing import Any

from wakelog.audit.findings import Finding
from wakelog.audit.records import Record
from wakelog.audit.trace import (
    AGENT_COUNTS,
    REMEMBERED_IDS,
    Trace,
    forget_oldest,
    is_plain_name,
    text_of,
)

_DENIALS = (
    "doesn't want to proceed with this tool use",
    "requested permissions to",
    "requires approval",
    "was blocked. For security",
)
_TARGETS = ("command", "file_path", "notebook_path")
_BACKGROUND_FAILURE = re.compile(r"<status>(failed|killed)</status>")


class _Messages:
    """What the two layouts share."""

    def read(self, trace: Trace) -> None:
        self.trace = trace
        self.errors: dict[str, Finding] = {}  # by call id
        self.refused: set[str] = set()
        trace.counts = AGENT_COUNTS | dict.fromkeys(("api_errors", "interrupts", "compactions"), 0)
        trace.each_record(self.record)

    def record(self, record: Record) -> None:
        kind = record.get("type")
        if kind == "assistant":
            self._assistant(record, record["message"])
        elif kind == "user":
            self._user(record["message"].get("content"))
        elif kind == "system" and record.get("subtype") in ("api_error", "api_retry"):
            self._api_error(_described(record.get("error"), record.get("error_status")))
        elif kind == "system" and record.get("subtype") == "compact_boundary":
            self.trace.count("compactions")

    def _api_error(self, message: str) -> None:
        self.trace.count("api_errors")
        self.trace.problem("api_error", "the model's API", message, key="api")

    def _assistant(self, record: Record, message: Record) -> None:
        content = message.get("content")
        if record.get("isApiErrorMessage") or record.get("error"):
            return self._api_error(text_of(content))
        if message.get("model") != "<synthetic>":
            self.trace.success("api", "the model answered later", "model-answered-later")
        for block in content if isinstance(content, list) else ():
            if block.get("type") == "tool_use":
                arguments = block.get("input")
                # Its result says only that it was launched.
                is_launch = isinstance(arguments, dict) and arguments.get("run_in_background")
                self.trace.call(
                    block["id"], str(block.get("name")), None if is_launch else _target(arguments)
                )
        return None

    def _user(self, content: Any) -> None:
        for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            kind = block.get("type")
            if kind == "tool_result" and block.get("is_error"):
                self._failed(block["tool_use_id"], text_of(block.get("content")))
            elif kind == "tool_result":
                self.trace.result(block["tool_use_id"])
            elif kind == "text":
                self._said(text_of(block["text"]))

    def _said(self, text: str) -> None:
        if text.startswith("[Request interrupted by user"):
            self.trace.count("interrupts")
            self.trace.problem("interrupted", "the turn", text)
        elif text.startswith("<task-notification>") and (found := _BACKGROUND_FAILURE.search(text)):
            summary = text[found.end() :].partition("<summary>")[2].partition("</summary>")[0]
            self.trace.problem("agent_error", "a background task", summary or f"it was {found[1]}")

    def _failed(self, id: str, text: str) -> None:
        rule = "denial-wording" if any(words in text[:400] for words in _DENIALS) else None
        denied, rule = id in self.refused or bool(rule), None if id in self.refused else rule
        if finding := self.trace.result(id, text, denied=denied, rule=rule):
            self.errors[id] = finding
            forget_oldest(self.errors)


def _target(arguments: Any) -> Any:
    if isinstance(arguments, dict):
        for name in _TARGETS:
            if name in arguments:
                return arguments[name]
    return arguments


def _described(error: Any, status: Any) -> str:
    """The status and the innermost message."""
    while isinstance(error, dict):
        status = status or error.get("status")
        error = (
            error.get("error") or error.get("message") or error.get("cause") or error.get("code")
        )
    return " ".join(str(part) for part in (status, error) if part) or "the request failed"


class Session(_Messages):
    name = "claude-code-session"

    def recognises(self, trace: Trace) -> bool:
        return any("sessionId" in r and "parentUuid" in r for r in trace.first_records)

    def read(self, trace: Trace) -> None:
        self._usage: dict[Any, tuple[int, int]] = {}  # a reply's lines repeat it; the last counts
        super().read(trace)
        self._add_usage(list(self._usage.values()))

    def _add_usage(self, replies: list[tuple[int, int]]) -> None:
        for name, tokens in zip(
            ("input_tokens", "output_tokens"), zip(*replies, strict=True), strict=False
        ):
            self.trace.count(name, sum(tokens))

    def record(self, record: Record) -> None:
        _Messages.record(self, record)
        if "agentId" in record and record.get("isSidechain"):
            self.trace.provides(record["agentId"])
        if (kind := record.get("type")) == "assistant":
            self._replied(record["message"])
        # A sub-agent is named by its result, and by its progress if it never got that far.
        elif isinstance(
            result := record.get("data" if kind == "progress" else "toolUseResult"), dict
        ):
            self._delegated(result.get("agentId"), record.get("sessionId"))

    def _replied(self, message: Record) -> None:
        if usage := message.get("usage"):
            tokens = int(usage.get("input_tokens") or 0), int(usage.get("output_tokens") or 0)
            self._usage[message.get("id") or self.trace.line] = tokens
            if len(self._usage) > REMEMBERED_IDS:
                self._add_usage(forget_oldest(self._usage))

    def _delegated(self, agent: object, session: object) -> None:
        if agent:
            file = f"agent-{agent}.jsonl"
            near = [f"{session}/subagents/**/{file}"] * is_plain_name(session)
            self.trace.needs(str(agent), *[*near, f"subagents/{file}", file] * is_plain_name(file))


class Stream(_Messages):
    name = "claude-code-stream"

    def recognises(self, trace: Trace) -> bool:
        kinds = ("system", "result", "assistant", "stream_event")
        return any("session_id" in r and r.get("type") in kinds for r in trace.first_records)

    def read(self, trace: Trace) -> None:
        self._has_ended = self._has_messages = False
        super().read(trace)
        if not self._has_ended:
            trace.limit("it ends before its result line")
        elif not self._has_messages:
            trace.limit("it is the result alone, which does not list tool calls or their errors")

    def record(self, record: Record) -> None:
        kind = record.get("type")
        if kind == "result":
            self._result(record)
        elif kind in ("assistant", "user"):
            self._has_ended, self._has_messages = False, True
        elif record.get("subtype") == "permission_denied":
            self.refused.add(record["tool_use_id"])
        elif record.get("subtype") == "task_notification" and record.get("status") == "failed":
            self.trace.problem("agent_error", "a background task", record.get("summary"))
        super().record(record)

    def _result(self, result: Record) -> None:
        trace, usage, self._has_ended = self.trace, result.get("usage") or {}, True
        trace.counts |= {n: int(usage[n]) for n in ("input_tokens", "output_tokens") if n in usage}
        if (cost := result.get("total_cost_usd")) is not None:
            trace.counts["cost_usd"] = float(cost)
        for index, denial in enumerate(result.get("permission_denials") or ()):
            if finding := self.errors.get(denial.get("tool_use_id")):
                trace.count("denied", finding.kind != "denied")
                finding.kind, finding.basis, finding.rule = "denied", "observed", None
            else:
                tool, path = str(denial.get("tool_name")), f".permission_denials[{index}]"
                trace.problem("denied", tool, _target(denial.get("tool_input")), path=path)
        if result.get("is_error") or result.get("subtype", "success") != "success":
            said = result.get("result") or "; ".join(map(str, result.get("errors") or ()))
            message = f"{result.get('subtype')}: {said}" if said else result.get("subtype")
            trace.problem("agent_error", "the turn", message, key="turn", recovered=False)
        else:
            trace.success("turn", "a later turn succeeded", "later-turn-succeeded")
