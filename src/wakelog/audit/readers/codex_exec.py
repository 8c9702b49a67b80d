"""The output of `codex exec --json`."""

from typing import Any

from wakelog.audit.records import Record
from wakelog.audit.trace import AGENT_COUNTS, Trace

_CALLS = frozenset(
    {"command_execution", "file_change", "mcp_tool_call", "web_search", "collab_tool_call"}
)
_EVENTS = ("thread.started", "turn.started", "turn.completed", "turn.failed", "item.completed")


class CodexExec:
    name = "codex-exec"

    def recognises(self, trace: Trace) -> bool:
        return any(record.get("type") in _EVENTS for record in trace.first_records)

    def read(self, trace: Trace) -> None:
        self._trace, self._has_ended, self._threads = trace, False, 0
        trace.counts = dict(AGENT_COUNTS)
        trace.each_record(self._record)
        if not self._has_ended:
            trace.limit("it ends in the middle of a turn")

    def _record(self, record: Record) -> None:
        trace, kind = self._trace, record.get("type") or ""
        if kind.startswith("item."):
            self._item(record["item"], kind == "item.completed")
        elif kind == "thread.started":
            if self._threads and not self._has_ended:
                trace.limit("a thread in it ends in the middle of a turn")
            self._threads += 1  # outputs that were appended to one file repeat their item ids
        elif kind == "turn.started":
            self._has_ended = False
        elif kind == "turn.completed":
            usage, self._has_ended = record.get("usage") or {}, True
            trace.counts |= {
                n: int(usage[n]) for n in ("input_tokens", "output_tokens") if n in usage
            }
            trace.success(self._threads, "a later turn succeeded", "later-turn-succeeded")
        elif kind == "turn.failed":
            self._has_ended, message = True, (record.get("error") or {}).get("message")
            trace.problem("agent_error", "the turn", message, key=self._threads, recovered=False)
        elif kind == "error":
            trace.problem("agent_error", "the stream", record.get("message"), key=self._threads)

    def _item(self, item: Record, is_completed: bool) -> None:
        trace, kind = self._trace, item.get("type") or item.get("item_type")
        if kind == "error" and is_completed:
            trace.problem("agent_error", "the agent", item.get("message"))
        if kind not in _CALLS:
            return
        id = self._threads, item["id"]
        status, code = item.get("status"), int(item.get("exit_code") or 0)
        trace.call(id, str(item.get("tool") or kind), _target(item))
        if kind == "collab_tool_call":
            for thread in item.get("receiver_thread_ids") or ():
                trace.needs(str(thread))
        if is_completed and (code or status in ("failed", "declined")):
            said = (item.get("error") or {}).get("message") or item.get("aggregated_output")
            message = ": ".join(filter(None, [f"exit code {code}" if code else status, said]))
            trace.result(id, message, denied=status == "declined")
        elif is_completed:
            trace.result(id, proves_success=status != "in_progress")


def _target(item: Record) -> Any:
    if changes := item.get("changes"):
        return " ".join(sorted(change["path"] for change in changes))
    return item.get("command") or item.get("query") or item.get("arguments")
