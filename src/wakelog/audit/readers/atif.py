"""Trajectories in the Agent Trajectory Interchange Format."""

from wakelog.audit.records import Record
from wakelog.audit.trace import Trace, is_plain_name, text_of

_FLAGS = ("is_error", "tool_result_is_error")
_MARK = "[error] tool reported failure"
_TOTALS = {
    "input_tokens": "total_prompt_tokens",
    "output_tokens": "total_completion_tokens",
    "cost_usd": "total_cost_usd",
}


class Atif:
    name = "atif"

    def recognises(self, trace: Trace) -> bool:
        return any(
            str(record.get("schema_version")).startswith("ATIF-v1.") and "steps" in record
            for record in trace.first_records
        )

    def read(self, trace: Trace) -> None:
        self._trace = trace
        trace.counts = dict.fromkeys(("steps", "tool_calls", "tool_errors", "denied"), 0)
        trace.each_record(self._trajectory)
        trace.limit("the format has no field for errors, so only those marked in passing are seen")

    def _trajectory(self, trajectory: Record) -> None:
        trace, totals = self._trace, trajectory.get("final_metrics") or {}
        trace.provides(str(trajectory.get("session_id")))
        for index, step in enumerate(trajectory["steps"]):
            self._step(step, f".steps[{index}]")
        for name, key in _TOTALS.items():
            if totals.get(key) is not None:
                trace.count(name, float(totals[key]) if name == "cost_usd" else int(totals[key]))

    def _step(self, step: Record, path: str) -> None:
        trace, calls = self._trace, step.get("tool_calls") or []
        trace.count("steps")
        trace.count("tool_calls", len(calls))
        results = (step.get("observation") or {}).get("results") or ()
        marked, tools = False, _tools_by_id(calls)
        for index, result in enumerate(results):
            content, place = text_of(result.get("content")), f"{path}.observation.results[{index}]"
            if _is_flagged(result) or _MARK in content:
                marked = True
                self._error(tools.get(str(result.get("source_call_id"))), content, place)
            elif content.startswith("Previous response had parsing errors"):
                trace.problem(
                    "refusal", "the model's reply", content, path=place, rule="parse-error-wording"
                )
            for ref in result.get("subagent_trajectory_ref") or ():
                file = ref.get("trajectory_path")
                trace.needs(str(ref.get("session_id") or file), *[file] * is_plain_name(file))
        if _is_flagged(step) and not marked:
            content = " ".join(text_of(it.get("content")) for it in results)
            self._error(tools.get(str(None)), content, path)

    def _error(self, tool: str | None, content: str, path: str) -> None:
        self._trace.count("tool_errors")
        self._trace.problem("error", tool or "unknown tool", content, path=path)


def _tools_by_id(calls: list[Record]) -> dict[str, str | None]:
    """Only where there is no doubt. A result without an id belongs to a step's only call."""
    tools: dict[str, str | None] = {}
    for call in calls:
        for id in {str(call.get("tool_call_id")), str(None)}:
            tools[id] = None if id in tools else str(call.get("function_name"))
    return tools


def _is_flagged(holder: Record) -> bool:
    extra = holder.get("extra") or {}
    return any(extra.get(flag) for flag in _FLAGS)
