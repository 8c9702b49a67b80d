"""The short run of the fault simulation. docs/faults.md has the long one."""

from collections import Counter

import pytest

from simulation.breaks import BREAKS
from simulation.nesting import history as nesting
from simulation.scenario import first_to_object, report, simulate, sweep
from simulation.world import FAULTS

ROWS = {
    *("reuse", "commit before sight", "edits", "order", "history", "ownership", "fence"),
    *("dead owner", "five deaths", "once", "intent", "approvals", "unchanged", "secrets"),
    *("changed event", "verify", "seals", "evidence", "published values", "prunes", "backups"),
    *("audit", "queued children", "signals", "budget", "full disk", "values", "idempotency key"),
    *("queue limits", "schedules", "cancels", "cache", "scopes"),
    *("keys", "pauses", "restarts", "shared limits", "streams", "model requests", "bills"),
}


def passed(worlds):
    """What happened in them all, and what was checked."""
    counts, checks = Counter(), Counter()
    for world in worlds:
        assert not world.oracle.objections, report(world)
        counts += world.oracle.counts
        checks += world.oracle.checks
    return counts, checks


def test_the_guarantees_hold_under_every_kind_of_fault():
    counts, checks = passed(map(simulate, range(100)))
    assert set(FAULTS) <= {what.partition(":")[0] for what in counts}
    assert set(checks) >= ROWS


def test_they_hold_after_a_crash_at_each_point_of_one_run():
    counts, _ = passed(sweep(1))
    assert {"crash: before append", "crash: inside transaction", "crash: after effect"} <= {*counts}


# Other tests leave idle threads behind, which hold no lock that the child needs.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_they_hold_under_real_kills():
    counts, _ = passed(simulate(seed, real=True) for seed in range(8))
    assert counts["SIGKILL"]


def test_a_seed_always_takes_the_same_course():
    def course(seed):
        notes = simulate(seed).notes
        return [note[2]["type"] if note[0] == "event" else note[0] for note in notes]

    for seed in range(5):
        assert course(seed) == course(seed)


@pytest.mark.parametrize("name", BREAKS)
def test_it_objects_to_a_broken_engine(name):
    broken, row = BREAKS[name]
    with broken():
        assert first_to_object(range(500), row)


def test_the_first_aims_hold_however_constructs_nest():
    found_faults = (466, 890, 922, 1787, 1915, 1990)
    checks, failed = nesting.tally([*range(60), *found_faults])
    assert not failed, nesting.report(next(iter(failed.values()))[0])
    aims = {"once", "authority", "current results", "spend", "messages", "rewrites"}
    assert set(checks) == aims
