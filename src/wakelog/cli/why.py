"""`why`: what a run was trying to do, what changed, and who or what allowed it."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import wakelog
from wakelog.cli import output, report
from wakelog.cli.app import Json, Location, RunId, app, full_id, open_existing
from wakelog.cli.output import line
from wakelog.model.values import preview

if TYPE_CHECKING:
    from rich.text import Text

_MAX_ROWS = 14
_HOW_IDENTIFIED = {"os-user": "operating-system user", "caller": "named by the calling program"}


@app.command(sort_key=4.5)
def why(run: RunId, /, *, store: Location = None, json: Json = False) -> None:
    """Say what a run was for, what changed at each step, and who or what allowed it.

    Example: wakelog why nightly
    """
    with open_existing(store, run) as opened:
        runs = list(_family(opened, full_id(opened, run)))
    keys = ("id", "status", "reason", "workflow", "goal", "arguments", "result", "budget")
    story: dict[str, Any] = {key: runs[0][key] for key in keys} | {
        "steps": [step for each in runs for step in _steps(each)],
        "approvals": [{"run_id": each["id"]} | a for each in runs for a in each["approvals"]],
        "decisions": [
            {"run_id": each["id"], "call": call["call"], "name": call["name"]} | decision
            for each in runs
            for call in each["calls"]
            for decision in call["decisions"]
        ],
    }
    if json:
        return output.print_json(story)
    width = output.console().width
    changes = list(_changes(story))
    for text in changes:
        text.truncate(width, overflow="ellipsis")
    return output.say(
        report.headline(runs[0]),
        "",
        line(("What it was trying to do", "bold")),
        f"  {story['goal'] or 'No goal was stated.'}",
        *(f"  {name} = {preview(value)}" for name, value in story["arguments"].items()),
        "",
        line(("What changed", "bold")),
        *changes,
        "",
        line(("Who allowed it", "bold")),
        *(list(_authority(story)) or ["  Nobody was asked: the workflow's code alone allowed it."]),
    )


def _family(store: wakelog.Store, run_id: str) -> Iterator[dict[str, Any]]:
    run = store.describe(run_id)
    yield run
    for child in dict.fromkeys(call["child"] for call in run["calls"] if call["child"]):
        if store.runs(prefix=child, limit=1):
            yield from _family(store, child)


def _steps(run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    keys = ("call", "name", "arguments", "result", "state", "once", "in_doubt", "changes")
    for call in run["calls"]:
        # A superseded effect still happened.
        if call["kind"] == "step" and (not call["superseded"] or call["once"] or call["changes"]):
            grants = call["attempts"][-1]["grants"] if call["attempts"] else []
            more = {"superseded": call["superseded"], "reconciled": call["reconciled"]}
            yield {key: call[key] for key in keys} | more | {"run_id": run["id"], "grants": grants}


def _is_notable(step: dict[str, Any]) -> bool:
    return bool(step["once"] or step["grants"] or step["changes"] or step["state"] != "succeeded")


def _changes(story: dict[str, Any]) -> Iterator["Text"]:
    """A row for each step; past a screenful, one for all the plain calls of each step."""
    steps, groups = story["steps"], dict[object, list[dict[str, Any]]]()
    approvers = {a["id"]: a["answer"]["by"] for a in story["approvals"] if a["answer"]}
    for index, step in enumerate(steps):
        alone = len(steps) <= _MAX_ROWS or _is_notable(step)
        groups.setdefault(index if alone else step["name"], []).append(step)
    for step, *others in itertools.islice(groups.values(), 2 * _MAX_ROWS):
        number = (f"  {step['call']:>4}  ", "dim")
        if others:
            yield line(number, f"{step['name']} x{len(others) + 1}")
            continue
        notes = [
            "once" * step["once"],
            "in doubt" if step["in_doubt"] else step["state"] * (step["state"] != "succeeded"),
            "found by reconcile" * step["reconciled"],
            "superseded" * bool(step["superseded"]),
            f"in child run {step['run_id']}" * (step["run_id"] != story["id"]),
            *(f"allowed by {approvers.get(grant, grant)}" for grant in step["grants"]),
        ]
        said = ", ".join(filter(None, notes))
        result = f" → {step['result']}" if step["result"] not in (None, "None") else ""
        flags = (f" [{said}]" if said else "", "yellow")
        yield line(number, step["name"], flags, f" ({step['arguments']}){result}")
        for change in step["changes"]:
            yield line(("          " + report.change_text(change), "yellow"))
    if hidden := max(0, len(groups) - 2 * _MAX_ROWS):
        yield line((f"  … and {hidden} more; --json has them all.", "dim"))
    if story["status"] == "succeeded":
        yield line(("  result  ", "dim"), preview(story["result"], 200))
    else:
        yield line((f"  {story['status']}  ", "dim"), story["reason"])


def _by(person: dict[str, Any]) -> str:
    how = _HOW_IDENTIFIED[person.get("identified", "os-user")]
    note = f": {person['note']}" if person["note"] else ""
    return f"by {person['by']} ({how}) at {output.local_time(person['time'])}{note}"


def _authority(story: dict[str, Any]) -> Iterator[str]:
    for approval in story["approvals"]:
        what = "renewal of " * approval["renewal"] + f'"{approval["name"]}"'
        role = f", role {approval['role']}" if approval["role"] else ""
        terms = f"{approval['id']}, {approval['state']}{role}"
        yield f"  {what} ({terms}): {preview(approval['payload'])}"
        if answer := approval["answer"]:
            yield f"    {'approved' if answer['granted'] else 'rejected'} {_by(answer)}"
        if approval["revocation"]:
            yield f"    revoked {_by(approval['revocation'])}"
    for decision in story["decisions"]:
        call = f"call {decision['call']} ({decision['name']})"
        yield f"  {call} resolved with {decision['action']} {_by(decision)}"
