"""What passes between the runs of one family, which is a root run and all its children.

A cancel goes down the tree and news goes up it. This module also finds what a family has left open:
a `once` call whose outcome nobody knows, and spending that a dead process never recorded.
"""

import contextlib
import itertools
from collections.abc import Container
from functools import partial

from wakelog.engine.journal import ownership
from wakelog.engine.journal.log import RunLog
from wakelog.engine.journal.recorder import Recorder
from wakelog.model import events as ev
from wakelog.model.budget import Spent, total
from wakelog.model.errors import Conflict, KeyUnavailable, LeaseLost, Pruned
from wakelog.model.history import CallRecord, History
from wakelog.model.rows import RunRow
from wakelog.storage.appender import Draft, amend_as_seen
from wakelog.storage.interfaces import Storage

AFTER_RESTORE = "it may have run after the backup that the store was restored from"


def in_doubt(storage: Storage, run_id: str) -> tuple[str, CallRecord] | None:
    """Find the first `once` call in doubt in a run or its children, with the id of its run."""
    for record in RunLog.load(storage, run_id, missing_ok=True).history.current():
        if record.is_in_doubt:
            return run_id, record
        if record.start.child and (found := in_doubt(storage, record.start.child)):
            return found
    return None


def unheard_of_children(storage: Storage, history: History) -> list[ev.ChildSpent]:
    """Give the totals of the children that have spent more than the history knows."""
    found = []
    for child, record in history.child_calls.items():
        if record.outcome is None and (row := storage.journal.row(child)):
            spent = Spent.of(row)  # as of its last stop
            if row.status in ("running", "interrupted", "cancelled", "failed"):
                own = RunLog.load(storage, child).history
                for event in unheard_of_children(storage, own):
                    own.apply(event)
                spent = own.spent_in_tree
            if any(spent.beyond(history.child_totals.get(child, Spent()))):
                found.append(ev.ChildSpent(child=child, spent=spent))
    return found


def _pass_up_spending(storage: Storage, child: RunRow) -> None:
    """Bring a child's total to its ancestors, one of which has succeeded without waiting for it."""

    def decide(log: RunLog, child_id: str, spent: Spent, row: RunRow | None) -> list[Draft]:
        more = spent.beyond(log.history.child_totals.get(child_id, Spent()))
        if not (row and any(more) and child_id in log.history.child_calls):
            return []
        drafts = [Draft(ev.ChildSpent(child=child_id, spent=spent))]
        if row.stop_seq:  # No turn will hear of it, and put it in the row.
            drafts.append(Draft(ev.SpentLate(more=more, total=Spent.of(row).plus(more))))
        return drafts

    child_id, spent = child.id, Spent.of(child)
    for ancestor in storage.ancestors(child) if any(spent) else ():
        log = RunLog.load(storage, ancestor.id)
        log.amend(partial(decide, log, child_id, spent))
        child_id, spent = ancestor.id, log.history.spent_in_tree


def cancel_tree(
    storage: Storage,
    run_id: str,
    by: str,
    *,
    through_parent: bool = False,
    canceller: Recorder | None = None,
) -> None:
    """Cancel a run and its unfinished children. A live owner is asked, and stops by itself.

    A `canceller` that has lost its own run cancels nothing, and hears of it at its next commit.
    """
    found = storage.journal.row(run_id)
    if through_parent and found is None:
        return
    if found and found.status == "failed" and _cancel_queued(storage, run_id, by, canceller):
        return  # they are all that is left of it to stop

    def decide(log: RunLog, row: RunRow | None) -> list[Draft]:
        from wakelog.engine.journal.spending import left_uncounted

        assert row
        if log.history.is_thread:
            raise Conflict(
                f"{run_id} is a LangGraph thread. Only the saver's delete_thread ends it."
            )
        if row.status in ("succeeded", "failed") and not through_parent:
            raise Conflict(f"Run {run_id} has already {row.status}; there is nothing to cancel.")
        if row.status in ev.FINISHED:
            return []
        events: list[ev.Event] = [ev.CancelRequested(by=by, through_parent=through_parent)]
        if ownership.has_live_owner(row):
            return [] if log.history.cancel else [Draft(events[0])]
        pending = (record for record in log.history.current() if record.state == "open")
        events += [ev.CallCancelled(call=record.start.call, with_run=True) for record in pending]
        events += (late := left_uncounted(log.history))
        totals = total([log.history.spent, *map(Spent.of, late)])._asdict()
        stop = ev.RunStopped(status="cancelled", reason=f"cancelled by {by}", **totals)
        return [*ownership.death_of_owner(row), *map(Draft, [*events, log.completed(stop)])]

    def cancel() -> None:
        if canceller:
            canceller.fence()
        log = next(logs)
        log.amend(partial(decide, log))
        if found and found.parent and not through_parent:  # Its row may not say that it owes this.
            wake_parent(storage, run_id)

    # Read before the run is locked, and afresh if an outage undoes the transaction.
    load = partial(RunLog.load, storage, run_id)
    logs = itertools.chain([load()], iter(load, None))
    try:
        storage.journal.locking((), cancel)
    except LeaseLost:
        return
    if found and found.live_key:
        wake_parent(storage, run_id)
    for child in storage.journal.rows(parent=run_id):
        if child.status not in ("succeeded", "cancelled"):
            its_parent = f"its parent, run {run_id}"
            cancel_tree(storage, child.id, its_parent, through_parent=True, canceller=canceller)


def cancel_overdue(storage: Storage, run_id: str) -> None:
    with contextlib.suppress(Conflict):  # it has just finished
        cancel_tree(storage, run_id, "its deadline")


def recall_children(parent: Recorder, unused: Container[int] = ()) -> None:
    """Cancel what is queued under calls that an edit has dropped, before workers go on with it."""
    log = parent.log
    for child, record in log.history.child_calls.items():
        if (record.superseded or record.start.call in unused) and child not in log.recalled:
            log.recalled.add(child)
            _cancel_queued(log.storage, child, f"an edit of run {log.run_id}", parent)


def _cancel_queued(storage: Storage, run_id: str, by: str, canceller: Recorder | None) -> bool:
    """Cancel the unfinished runs that have a queue, among this one and all under it.

    Gives False if there is none.
    """
    found = [
        member
        for member in storage.family(run_id)
        if member.queue and member.status in ev.UNFINISHED
    ]
    for row in found:
        cancel_tree(storage, row.id, by, through_parent=True, canceller=canceller)
    return bool(found)


def wake_parent(
    storage: Storage, run_id: str, *, known_to: str | None = None, has_news: bool = False
) -> None:
    """Write `run.woken` to a child's parent, and so on up to a run that is live or has a queue.

    A parent is left alone if it still has the owner that the news is `known_to`. The child's debt
    is settled last, so after a kill a parent may be woken twice, but never not at all.
    """
    first = storage.journal.glimpse(run_id, 1)
    if first is None:
        return
    row, stop_seq = first.row, first.row.stop_seq
    if row.owes_parent and not row.parent:  # What it owes is to its key's next run.
        from wakelog.engine.journal import successors

        with contextlib.suppress(KeyUnavailable):  # A process that has the key will do it.
            successors.pass_on(storage, row)
        return

    above: list[RunRow | None] = []  # the ancestors, as they were seen and as they were told

    def tell(child: str, parent: RunRow | None) -> list[Draft]:
        above.append(parent)
        return [Draft(ev.RunWoken(child=child))]

    def settle(latest: RunRow | None) -> list[Draft]:
        # If it has stopped once more meanwhile, the parent is yet to hear of that.
        is_told = latest and latest.owes_parent and latest.stop_seq in (stop_seq, None)
        return [Draft(ev.ParentWoken())] if is_told else []

    with contextlib.suppress(Pruned):  # The whole family has just expired.
        while row.parent and (parent := storage.journal.glimpse(row.parent, 1)):
            if known_to and parent.row.owner == known_to:
                break
            above.append(parent.row)
            if _cares(storage, parent.row, row, has_news):
                amend_as_seen(storage, parent, partial(tell, row.id))
            if not _needs_its_parent(row := parent.row):
                break
        if any(ancestor and ancestor.status == "succeeded" for ancestor in above):
            _pass_up_spending(storage, first.row)
        if first.row.owes_parent:
            amend_as_seen(storage, first, settle)


def pass_on_news(storage: Storage, run_id: str) -> None:
    """Wake a parent after a signal, an answer or a decision has been written to its child."""
    if (row := storage.journal.row(run_id)) and row.parent and _needs_its_parent(row):
        wake_parent(storage, run_id, has_news=True)


def _needs_its_parent(row: RunRow) -> bool:
    """Say whether only its parent can act on a run's news.

    No worker takes a cancelled child, yet its parent may be held by a doubt in or under it.
    """
    return not ownership.has_live_owner(row) and (not row.queue or row.status == "cancelled")


def _cares(storage: Storage, parent: RunRow, child: RunRow, has_news: bool) -> bool:
    status = storage.taken_with(parent).status
    if status == "failed" and (child.status == "succeeded" or has_news):
        call = RunLog.load(storage, parent.id).history.child_calls.get(child.id)
        return call is not None and call.state == "failed"  # only if it failed with this child
    return status not in ev.FINISHED
