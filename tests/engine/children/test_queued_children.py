"""Children that other workers run."""

import signal

import pytest

import wakelog
from rig import calls_of, children, eventually, types_of

pytestmark = pytest.mark.both_stores

FLOW = """
    @wakelog.step
    def work(word):
        note(f"began {word}")
        wakelog.spend(usd=1)
        while flag(f"hold {word}"):
            time.sleep(0.01)
        if flag(f"fail {word}"):
            raise KeyError(word)
        if flag(f"block {word}"):
            raise wakelog.Blocked("no disk")
        note(f"ended {word}")
        return os.getpid()

    @wakelog.step(once=True)
    def send(word):
        note(f"sent {word}")

    @wakelog.workflow
    async def inner(word, sends=False):
        pid = await work(word)
        if sends:
            await send(word)
        return word, pid

    @wakelog.workflow
    async def main(words, limit=None, sends=False):
        calls = (wakelog.child(inner, {"word": w, "sends": sends}, queue="far") for w in words)
        return await wakelog.parallel(calls, limit=limit)

    @wakelog.workflow
    async def top(word):
        return await wakelog.child(main, {"words": word, "sends": True})

    @wakelog.workflow
    async def after(word):
        await work(word)
        return await wakelog.child(inner, {"word": "same"}, queue="far")

    @wakelog.workflow
    async def hasty():
        await asyncio.gather(wakelog.child(inner, {"word": "a"}, queue="far"), work("b"))
"""


@pytest.fixture
def fleet(project):
    project.write(FLOW)
    project.near = project.start("worker", "flow.py", "--queue", "default", "--slots", "1")
    project.far = project.start("worker", "flow.py", "--queue", "far")
    return project


def start(project, budget=None, **args):
    project.store.start(project.load().main, args, run_id="r", budget=budget)


def until(store, status, run_id="r"):
    return eventually(lambda: (run := store.get(run_id)).status == status and run)


def test_they_run_in_their_queue_and_the_parent_holds_no_slot(fleet, store):
    fleet.set("hold a")
    start(fleet, words="abcd", limit=2)
    eventually(lambda: fleet.has_noted("ended d"))
    assert 'in queue "far"' in until(store, "waiting").reason
    noted = fleet.ran()
    assert (
        noted.index("ended b")
        < noted.index("began c")
        < noted.index("ended c")
        < noted.index("began d")
    )
    fleet.clear("hold a")
    run = until(store, "succeeded")
    assert run.result == [(word, fleet.far.pid) for word in "abcd"] and run.spent.usd == 4
    assert fleet.resume().executed == 0 and store.verify().ok


def test_a_block_shows_in_the_parent_and_a_failure_is_retried_by_a_resume(fleet, store):
    fleet.set("block a"), fleet.set("fail b")
    start(fleet, words="ab")
    assert "no disk" in until(store, "blocked").reason
    fleet.clear("block a")
    store.resolve("r", action="retry")
    assert "KeyError" in until(store, "failed").reason
    fleet.clear("fail b"), fleet.ran()
    assert [word for word, _ in fleet.resume().result] == ["a", "b"]
    assert fleet.ran() == ["began b", "ended b"] and store.verify().ok


def test_a_cancel_or_an_edit_reaches_a_child_that_is_under_way(fleet, store):
    fleet.set("hold a"), fleet.set("hold b")
    start(fleet, words="a", sends=True)
    eventually(lambda: fleet.has_noted("began a") and until(store, "waiting"))
    fleet.resume(args={"words": "b"})
    eventually(lambda: fleet.has_noted("began b"))
    store.cancel("r")
    eventually(lambda: [run.status for run in children(store)] == ["cancelled"] * 2)
    assert not any(word.startswith("sent") for word in fleet.ran())


RACING = """
    @wakelog.workflow
    async def slow():
        await work("early")
        await work("late")
        await wakelog.receive("never")

    @wakelog.workflow
    async def middle():
        await wakelog.child(slow, queue="far")

    @wakelog.workflow
    async def racer(loser="slow"):
        call = wakelog.child(slow, queue="far") if loser == "slow" else wakelog.child(middle)
        await wakelog.race(call, wakelog.receive("stop"))

    @wakelog.workflow
    async def above():
        await wakelog.child(racer)
"""


@pytest.mark.parametrize("is_at_work", [False, True])
@pytest.mark.parametrize("shape", ["direct", "under the loser", "under a child"])
def test_what_a_child_spent_before_it_lost_a_race_is_in_the_total(project, shape, is_at_work):
    project.write(FLOW + RACING)
    flow, store = project.load(), project.store
    workflow = flow.above if shape == "under a child" else flow.racer
    args = {"loser": "middle"} if shape == "under the loser" else {}
    if is_at_work:
        project.set("hold late")
    store.run(workflow, args, run_id="r")
    ids = {run.workflow: run.id for run in store.runs()}
    worker = project.start("worker", "flow.py", "--queue", "far")
    eventually(lambda: project.has_noted("began late"))
    if is_at_work:
        # It is frozen so that it ends after its parent, and between commits so that it has no lock.
        eventually(lambda: len(calls_of(store, ids["slow"])) == 2)
        store._storage.journal.atomically(lambda: worker.send_signal(signal.SIGSTOP))
    else:
        until(store, "waiting", ids["slow"])
    store.signal(ids["racer"], "stop")
    assert store.resume("r", workflow).status == "succeeded"
    if is_at_work:
        worker.send_signal(signal.SIGCONT)
        project.clear("hold late")
    until(store, "cancelled", ids["slow"])
    eventually(lambda: {run.spent.usd for run in store.runs()} == {2})
    assert store.resume("r", workflow).spent.usd == 2 and store.verify().ok


def test_what_a_child_spent_before_an_edit_dropped_it_is_in_the_total(project, store):
    project.write(FLOW)
    project.run({"words": "a", "sends": True})
    project.edit("        await send(word)", '        await wakelog.receive("never")')
    assert store.resume(children(store)[0].id, project.load().inner).status == "waiting"
    run = project.resume(args={"words": ""})
    assert run.status == "succeeded" and run.spent.usd == store.get("r").spent.usd == 1


def test_an_edit_cannot_repeat_an_effect_through_a_new_child(fleet, store):
    start(fleet, words="a", sends=True)
    until(store, "succeeded"), fleet.ran()
    assert "may repeat" in fleet.resume(args={"words": "b"}).reason and "sent b" not in fleet.ran()


def test_a_child_gets_what_is_left_of_the_budget(fleet, store):
    start(fleet, wakelog.Budget(usd=1.5), words="ab", limit=1, sends=True)
    assert "budget" in until(store, "blocked").reason and "sent b" not in fleet.ran()
    assert fleet.resume(budget=wakelog.Budget(usd=5)).spent.usd == 2 and fleet.ran() == ["sent b"]


def test_a_kill_between_a_childs_end_and_telling_its_parent_loses_nothing(project, store):
    project.write(
        FLOW
        + """
    if __name__ == "__main__":
        from wakelog.engine.journal import family
        family.wake_parent = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        wakelog.Worker(wakelog.open(), inner).run()
    """
    )
    assert project.run({"words": "a"}).status == "waiting"
    assert project.python("flow.py").wait() == -9 and "run.woken" not in types_of(store, "r")
    project.start("worker", "flow.py")
    assert until(store, "succeeded").result and project.ran() == ["began a", "ended a"]


def test_under_a_grant_a_queued_child_runs_in_its_parents_process(project):
    project.write(FLOW).edit("    calls =", '    await wakelog.approval("go")\n    calls =')
    project.run({"words": "a"})
    project.store.approvals.approve(project.store.approvals.pending()[0].id)
    assert project.run().status == "succeeded"
    assert [child.queue for child in children(project.store)] == [None]


def test_an_edit_cancels_what_a_dropped_child_has_queued(project, store):
    store.run(project.write(FLOW).load().top, {"word": "a"}, run_id="r")
    store.resume("r", args={"word": "b"})
    project.start("worker", "flow.py")
    until(store, "succeeded")
    assert project.ran() == ["began b", "ended b", "sent b"] and store.runs("queued") == []


def test_a_decision_on_a_failed_child_carries_its_parent_on(fleet, store):
    fleet.set("fail a")
    start(fleet, words="a")
    until(store, "failed")
    fleet.clear("fail a"), fleet.ran()
    store.resolve(children(store)[0].id, action="retry")
    assert until(store, "succeeded").result == [("a", fleet.far.pid)]
    assert fleet.ran() == ["began a", "ended a"]


def test_a_child_starts_over_in_its_queue(fleet, store):
    store.start(fleet.load().after, {"word": "a"}, run_id="r")
    until(store, "succeeded"), fleet.ran()
    store.resume("r", args={"word": "b"})
    assert until(store, "succeeded").result == ("same", fleet.far.pid)
    assert fleet.ran() == ["began b", "ended b", "began same", "ended same"]
    assert store.get("r").spent.usd == 4 and store.verify().ok


def test_cancelling_a_failed_parent_stops_what_it_left_in_a_queue(project, store):
    project.write(FLOW).set("fail b")
    assert store.run(project.load().hasty, run_id="r").status == "failed"
    assert store.cancel("r").status == "failed" and children(store)[0].status == "cancelled"
    with pytest.raises(wakelog.Conflict, match="already failed"):
        store.cancel("r")
