"""Which failed calls ended a run, and what ran after them."""

from wakelog.engine.workflow.branch import Failures
from wakelog.engine.workflow.replay import Replay


def calls_behind(error: BaseException, replay: Replay) -> set[int]:
    """The calls whose failures lead to `error`, through its causes and groups."""
    calls, seen, pending = set(), set(), [error]
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if id(error) in replay.failure_calls:
            calls.add(replay.failure_calls[id(error)][1])
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
        if error.__cause__ is not None:
            pending.append(error.__cause__)
        if error.__context__ is not None and not error.__suppress_context__:
            pending.append(error.__context__)
    return calls


def steps_after(calls: set[int], replay: Replay) -> list[int]:
    """Steps completed by a branch that had received one of these failures: maybe clean-up."""
    tainted: dict[int, bool] = {}

    def known(node: Failures) -> bool | None:
        return tainted.get(id(node)) if isinstance(node, tuple) else node in calls

    def is_tainted(root: Failures) -> bool:
        pending = [root]  # not recursive: the tree is as deep as there were failures
        while pending:
            node = pending[-1]
            if isinstance(node, tuple) and known(node) is None:
                if unknown := [half for half in node if known(half) is None]:
                    pending += unknown
                    continue
                tainted[id(node)] = any(map(known, node))
            pending.pop()
        return bool(known(root))

    return [step for step, received in replay.steps_after_failures if is_tainted(received)]
