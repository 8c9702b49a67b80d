"""Branches: each is one sequence of calls in a workflow, such as one arm of a `parallel`.

A call's address is its branch's path and its ordinal there. A `Branch` is what the running code has
seen so far, and its `RecordedBranch` is what earlier executions left at the same address.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from wakelog.model.history import CallRecord, History


class RecordedBranch:
    """The records that earlier executions left at one path, and the branches under it."""

    __slots__ = ("calls", "groups", "last_ordinal", "tasks")

    def __init__(self) -> None:
        self.calls: dict[int, CallRecord] = {}  # the latest at each ordinal, superseded or not
        self.groups: dict[int, dict[str, RecordedBranch]] = {}
        self.tasks: dict[int, RecordedBranch] = {}
        self.last_ordinal = -1

    def at(self, ordinal: int) -> Iterator[CallRecord]:
        """Give the current records at an ordinal: its call, or everything under its `parallel`."""
        if (record := self.calls.get(ordinal)) and record.superseded is None:
            yield record
        for branch in self.groups.get(ordinal, {}).values():
            yield from branch.since()

    def since(self, ordinal: int = 0, task: int = 0) -> Iterator[CallRecord]:
        """Give the current records of this branch and those under it, from a given point on."""
        for later in range(ordinal, self.last_ordinal + 1):
            yield from self.at(later)
        for number, branch in self.tasks.items():
            if number >= task:
                yield from branch.since()

    def latest(self) -> Iterator[CallRecord]:
        """Give the latest record at each address in this branch and under it, superseded or not."""
        yield from self.calls.values()
        named = (branch for group in self.groups.values() for branch in group.values())
        for branch in (*named, *self.tasks.values()):
            yield from branch.latest()


def arrange(history: History) -> RecordedBranch | None:
    if not history.calls:
        return None
    branches = {"": RecordedBranch()}

    def find(path: str) -> RecordedBranch:
        parent_path, _, segment = path.rpartition("/")
        parent = branches.get(parent_path) or find(parent_path)
        branch = branches[path] = RecordedBranch()
        if segment.startswith("t"):
            parent.tasks[int(segment[1:])] = branch
        else:
            ordinal, name = segment.split(":")
            parent.groups.setdefault(int(ordinal), {})[name] = branch
            parent.last_ordinal = max(parent.last_ordinal, int(ordinal))
        return branch

    for record in history.calls.values():
        start = record.start
        branch = branches.get(start.branch) or find(start.branch)
        branch.calls[start.ordinal] = record
        if start.ordinal > branch.last_ordinal:
            branch.last_ordinal = start.ordinal
    return branches[""]


# The failed calls that a branch has received, as a tree that shares its older parts with other
# branches. Sets would be copied at every fork.
Failures: TypeAlias = "int | tuple[Failures, Failures] | None"


def merge(known: Failures, more: Failures) -> Failures:
    if more is None or more is known:
        return known
    return more if known is None else (known, more)


class Branch:
    """One branch of the running workflow.

    Its `mark` is the sequence number of the newest outcome that it has seen, itself or through a
    join. A record is reused only if it began after the mark, since otherwise it was made without
    that outcome.
    """

    __slots__ = (
        "draws",
        "failures",
        "gates",
        "grants_to_pass",
        "inherited_failures",
        "join_ordinal",
        "label",
        "limits",
        "mark",
        "next_ordinal",
        "next_task",
        "order",
        "parent",
        "path",
        "recorded",
        "rewound",
        "searched_mark",
        "watched_failures",
        "watched_grants",
        "watched_mark",
    )

    def __init__(
        self,
        recorded: RecordedBranch | None,
        parent: "Branch | None" = None,
        segment: str = "",
        position: tuple[int, ...] = (),
    ) -> None:
        self.recorded = recorded  # what earlier executions left at this path
        self.parent = parent
        self.path: str = f"{parent.path}/{segment}" if parent else ""
        self.order: tuple[int, ...] = parent.order + position if parent else ()
        self.mark: int = parent.mark if parent else 0
        self.failures: Failures = parent.failures if parent else None
        self.inherited_failures = self.failures
        # For the live half, which a replay only passes down.
        self.limits: tuple[Any, ...] = parent.limits if parent else ()
        self.gates: tuple[Any, ...] = parent.gates if parent else ()
        # Of its gates, the grants that it has awaited or joined, which cover whoever joins it.
        self.grants_to_pass: tuple[Any, ...] = ()
        self.next_ordinal = self.next_task = 0
        self.join_ordinal: int | None = None  # where the parent waits for this branch, if it must
        self.label: str | None = None  # for `show`, until it has been recorded
        self.draws: dict[str, int] | None = None
        self.rewound = False  # its later records have been superseded
        self.searched_mark = 0  # with which `newly_outdated_above` last looked at its records
        # From tasks that this branch watches and that have ended; it takes them at its next wait.
        self.watched_mark = 0
        self.watched_grants: tuple[Any, ...] = ()
        self.watched_failures: Failures = None

    def take_ordinal(self) -> int:
        self.next_ordinal += 1
        return self.next_ordinal - 1

    def fork_task(self) -> "Branch":
        number, self.next_task = self.next_task, self.next_task + 1
        recorded = self.recorded and self.recorded.tasks.get(number)
        return Branch(recorded, self, f"t{number}", (self.next_ordinal, number))

    def join(self, finished: "Branch") -> None:
        self.mark = max(self.mark, finished.mark)
        if finished.failures is not finished.inherited_failures:
            self.failures = merge(self.failures, finished.failures)
        if finished.grants_to_pass:
            self.take_grants(finished.grants_to_pass)

    def take_grants(self, grants: tuple[Any, ...]) -> None:
        new = tuple(grant for grant in dict.fromkeys(grants) if grant not in self.gates)
        self.gates, self.grants_to_pass = self.gates + new, self.grants_to_pass + new

    def note_watched(self, finished: "Branch") -> None:
        self.watched_mark = max(self.watched_mark, finished.mark)
        self.watched_failures = merge(self.watched_failures, finished.failures)
        self.watched_grants += finished.grants_to_pass

    def join_watched(self) -> None:
        self.mark = max(self.mark, self.watched_mark)
        self.failures = merge(self.failures, self.watched_failures)
        self.watched_failures = None
        if self.watched_grants:
            self.take_grants(self.watched_grants)
            self.watched_grants = ()

    def leave(self, gate: object) -> None:
        self.gates = tuple(other for other in self.gates if other is not gate)
        self.grants_to_pass = tuple(other for other in self.grants_to_pass if other is not gate)

    def newly_outdated_above(self) -> Iterator[CallRecord]:
        """Give the records that its ancestors have yet to reach, and that their marks rule out."""
        for above in self.parent.lineage() if self.parent else ():
            if above.recorded and not above.rewound and above.searched_mark < above.mark:
                above.searched_mark = above.mark
                ahead = above.recorded.since(above.next_ordinal, above.next_task)
                yield from (record for record in ahead if record.start.seq <= above.mark)

    def lineage(self) -> Iterator["Branch"]:
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent
