"""Children that their parent stops waiting for: losers, and tasks left behind."""

import asyncio

import pytest

import wakelog
from rig import eventually, types_of
from wakelog.engine import operations


def children(store):
    return [run for run in store.runs() if run.parent]


@wakelog.workflow
async def idle():
    await wakelog.receive("never")


@pytest.fixture
def flow(ran):
    """A child whose effect does not end, and a step that waits for it to begin."""

    @wakelog.step(once=True, version=0)
    async def send():
        ran.append("sending")
        await asyncio.sleep(60)

    @wakelog.step(version=0)
    async def has_begun():
        while not ran:
            await asyncio.sleep(0.005)

    @wakelog.workflow
    async def part():
        await send()

    return part, has_begun


@pytest.mark.parametrize("queue", [None, "far"])
def test_one_that_loses_as_its_call_is_recorded_is_not_created(store, queue):
    @wakelog.workflow
    async def main():
        await wakelog.receive("go")
        return await wakelog.race(wakelog.receive("abort"), wakelog.child(idle, queue=queue))

    store.run(main, run_id="r")
    store.signal("r", "abort", "stop"), store.signal("r", "go")
    assert (store.resume("r", main).result, children(store)) == ((0, "stop"), [])


@pytest.mark.parametrize("cancels", [False, True])
def test_a_workflow_that_returns_while_it_replays_cancels_them(store, cancels):
    @wakelog.step
    def ask():
        raise wakelog.Blocked("decide")

    @wakelog.workflow
    async def main():
        task = asyncio.create_task(wakelog.child(idle, queue="far"))
        await ask()
        if cancels:
            task.cancel()

    store.run(main, run_id="r")
    store.resolve("r", action="result", result=None)
    assert store.resume("r", main).status == "succeeded"
    assert [run.status for run in children(store)] == ["cancelled"]


@pytest.mark.parametrize("turns", range(8))
def test_an_effect_that_never_began_is_not_in_doubt_and_holds_no_replay(store, ran, turns):
    @wakelog.step(once=True, version=0)
    async def send():
        ran.append("sent")

    @wakelog.step
    async def spin():
        for _ in range(turns):
            await asyncio.sleep(0)

    @wakelog.workflow
    async def part():
        await send()

    @wakelog.workflow
    async def main():
        task = asyncio.create_task(wakelog.child(part))
        await spin()
        task.cancel()
        await asyncio.wait([task])

    assert store.run(main, run_id="r").status == store.resume("r", main).status == "succeeded"
    for child in children(store):
        assert store.resume(child.id, part).status == "succeeded" and ran == ["sent"]


@pytest.mark.parametrize("cancels", [False, True])
def test_a_workflow_that_returns_with_an_effect_in_doubt_blocks(store, ran, flow, cancels):
    part, has_begun = flow

    @wakelog.workflow
    async def main():
        task = asyncio.create_task(wakelog.child(part))
        await has_begun()
        if cancels:
            task.cancel()
            await wakelog.sleep(0.1)

    for run in (store.run(main, run_id="r"), store.resume("r", main)):
        assert run.status == "blocked" and "send) in doubt" in run.reason
    store.resolve("r", action="result", result=None)
    assert (store.resume("r", main).status, ran) == ("succeeded", ["sending"])


def test_resolving_a_queued_losers_effect_carries_its_parent_on(store, flow, background):
    part, has_begun = flow

    @wakelog.workflow
    async def main():
        return await wakelog.race(wakelog.child(part, queue="far"), has_begun())

    worker = wakelog.Worker(store, main, part)
    background(worker.run)
    try:
        store.start(main, run_id="r")
        eventually(lambda: [run.status for run in store.runs()] == ["cancelled", "blocked"])
        # Once the parent has heard of the child's stop, only the decision can wake it.
        eventually(lambda: "parent.woken" in types_of(store, children(store)[0].id))
        eventually(lambda: types_of(store, "r")[-1] == "run.stopped")
        store.resolve("r", action="result", result=None)
        eventually(lambda: store.get("r").status == "succeeded")
    finally:
        worker.stop()


def test_an_effect_that_a_worker_begins_just_before_the_cancel_holds_the_parent(
    store, ran, flow, background, monkeypatch
):
    part, _ = flow

    @wakelog.workflow
    async def main():
        return await wakelog.race(wakelog.child(part, queue="far"), wakelog.receive("abort"))

    def cancel_late(*args, cancel=operations.cancel_tree, **options):
        if not ran:
            background(worker.run)
            eventually(lambda: ran)
        cancel(*args, **options)

    worker = wakelog.Worker(store, part)
    store.run(main, run_id="r")
    store.signal("r", "abort")
    monkeypatch.setattr(operations, "cancel_tree", cancel_late)
    try:
        assert "send) in doubt" in store.resume("r", main).reason
    finally:
        worker.stop()
