"""What must stand before anything acts: a grant, a budget for the whole tree, and no repeat."""

import asyncio

import pytest

import wakelog
from rig import another_store, calls_of, children, eventually, types_of
from wakelog.engine.calls.children import Placement, PlacementFacts, place

pytestmark = pytest.mark.both_stores


def until(store, status, run_id="r"):
    return eventually(lambda: (run := store.get(run_id)).status == status and run)


def test_publish_waits_for_a_revoked_grant(store):
    @wakelog.workflow
    async def main():
        async with wakelog.approval("ship"):
            await wakelog.receive("go")
            return await wakelog.publish("k", 1)

    store.run(main, run_id="r")
    store.approvals.approve(id := store.approvals.pending()[0].id)
    store.approvals.revoke(id), store.signal("r", "go")
    assert "renewal" in store.resume("r", main).reason and not store.published()
    store.approvals.approve(renewal := store.approvals.pending()[0].id)
    assert store.resume("r", main).result == 1
    assert calls_of(store, "r")[-1]["attempts"][0]["grants"] == [renewal]


def test_publish_waits_for_a_world_that_has_moved(store):
    price = [1]

    @wakelog.workflow
    async def main():
        async with wakelog.unchanged(lambda: price[0]):
            await wakelog.receive("go")
            return await wakelog.publish("k", 1)

    store.run(main, run_id="r")
    price[0] = 2
    store.signal("r", "go")
    assert "has moved" in store.resume("r", main).reason and not store.published()
    store.resolve("r", action="keep")
    assert store.resume("r", main).result == 1


@pytest.fixture
def spenders(ran):
    @wakelog.step(version=0)
    async def spend():
        ran.append(1)
        wakelog.spend(usd=0.25)

    @wakelog.workflow
    async def part(n, queues):
        if queues:
            return await wakelog.child(part, {"n": n, "queues": queues[1:]}, queue=queues[0])
        for _ in range(4):
            await spend()
        return None

    @wakelog.workflow
    async def main(queues):
        await wakelog.parallel(part(n, queues) for n in range(5))

    return main, part


@pytest.mark.parametrize("queues", [["far"], ["far", None], [None, "far"], ["far", "far"]])
@pytest.mark.parametrize("budget", [wakelog.Budget(usd=1.5), wakelog.Budget(calls=6)])
def test_queued_children_share_one_budget(store, ran, work, spenders, queues, budget):
    store.start(spenders[0], {"queues": queues}, run_id="r", budget=budget)
    work(*spenders, slots=1)
    eventually(lambda: {run.status for run in store.runs()} == {"blocked", "succeeded"})
    assert "budget of run r " in until(store, "blocked").reason and len(ran) == 6

    def resumed():
        try:
            return store.resume("r", budget=wakelog.Budget(usd=9))
        except wakelog.Busy:  # the worker is yet to hear of the last child
            return None

    eventually(resumed)
    assert (
        until(store, "succeeded").spent[:3] == (5, 0, 20) and len(ran) == 20 and store.verify().ok
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_what_a_killed_child_spent_counts_before_work_that_is_redone(project, depth):
    project.write(f"""
        @wakelog.step
        def pay(word):
            die_if(word)
            note(word)
            wakelog.spend(usd=1)

        @wakelog.workflow
        async def part(depth):
            if depth > 1:
                return await wakelog.child(part, dict(depth=depth - 1))
            await pay("inside")
            await pay("fatal")

        @wakelog.workflow
        async def main():
            await pay("first")
            await wakelog.child(part, dict(depth={depth}))
    """).set("fatal")
    project.run_until_killed()
    run = project.resume(at=1, budget=wakelog.Budget(usd=2))
    assert (run.status, run.spent.usd, project.ran()) == ("blocked", 2, ["first", "inside"])
    project.clear("fatal")
    assert project.resume(budget=wakelog.Budget(usd=9)).spent.usd == 5


@pytest.mark.parametrize("queue", [None, "far"])
def test_a_child_that_is_resumed_alone_is_under_its_parents_budget(store, ran, spenders, queue):
    main, part = spenders
    store.run(main, {"queues": [queue]}, run_id="r", budget=wakelog.Budget(usd=0.5))
    before = len(ran)
    for child in children(store):
        assert (
            "budget of run r " in store.resume(child.id, part, budget=wakelog.Budget(usd=9)).reason
        )
    assert len(ran) == max(2, before)


def test_a_decision_touches_one_call(store, ran, work):
    @wakelog.step(version=0)
    async def send(n):
        ran.append(n)
        assert ran.count(n) > 1

    @wakelog.workflow
    async def part():
        await wakelog.parallel(map(send, "cd"))

    @wakelog.workflow
    async def main():
        await wakelog.parallel([send("a"), send("b"), wakelog.child(part)])

    store.run(main, run_id="r")
    work(main)
    [child] = children(store)
    for run_id, call, action, more in [
        ("r", 1, "result", ""),
        (child.id, 1, "retry", "c"),
        ("r", 2, "retry", "b"),
        ("r", 3, "retry", "d"),
    ]:
        turns, before = types_of(store, "r").count("run.stopped"), len(ran)
        store.resolve(run_id, call, action=action, **{"result": 1} if action == "result" else {})
        eventually(lambda turns=turns: types_of(store, "r").count("run.stopped") > turns)
        assert "".join(ran[before:]) == more
    assert store.get("r").status == "succeeded"


@pytest.fixture
def send(ran):
    @wakelog.step(once=True, version=0, name="send")
    async def send():
        ran.append("sent")

    return send


@pytest.mark.parametrize("on_edit", ["rerun", "keep"])
@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("is_moved", [True, False])
def test_an_effect_moved_out_of_a_loser_is_not_repeated(
    store, ran, send, on_edit, in_child, is_moved
):
    code = {"in loser": True}

    @wakelog.workflow
    async def loser():
        if code["in loser"]:
            await send()
            await wakelog.receive("never")
        await wakelog.receive("never")

    @wakelog.workflow
    async def main():
        await wakelog.race(wakelog.child(loser) if in_child else loser(), wakelog.receive("win"))
        await wakelog.receive("go")
        await send()

    store.run(main, run_id="r"), store.signal("r", "win"), store.resume("r")
    code["in loser"] = not is_moved
    store.signal("r", "go")
    run = store.resume("r", on_edit=on_edit)
    assert ("may repeat" in run.reason, len(ran)) == (is_moved, 1 if is_moved else 2)


@pytest.mark.parametrize("queue", [None, "far"])
@pytest.mark.parametrize("source", ["parent", "sibling"])
@pytest.mark.parametrize("on_edit", ["rerun", "keep"])
@pytest.mark.parametrize("is_moved", [True, False])
def test_nor_is_one_moved_into_a_child_that_goes_on_alone(
    store, ran, send, queue, source, on_edit, is_moved
):
    code = {"there": True}

    @wakelog.workflow
    async def other():
        if code["there"]:
            await send()

    @wakelog.workflow
    async def part():
        await wakelog.receive("go")
        await send()

    @wakelog.workflow
    async def main():
        first = other() if source == "parent" else wakelog.child(other)
        await asyncio.gather(first, wakelog.child(part, queue=queue))

    store.run(main, run_id="r")
    [child] = store.runs(workflow="part")
    code["there"] = not is_moved
    store.signal(child.id, "go")
    run = store.resume(child.id, on_edit=on_edit)
    assert ("may repeat" in run.reason, len(ran)) == (is_moved, 1 if is_moved else 2)


def test_a_forks_finished_child_is_finished(store):
    @wakelog.workflow
    async def part(fails):
        assert not fails
        return await wakelog.now()

    @wakelog.workflow
    async def main():
        calls = [wakelog.child(part, {"fails": it}) for it in (False, True)]
        return (await wakelog.parallel(calls, errors="return"))[0], await wakelog.now()

    first = store.run(main, run_id="r").result[0]
    store.fork("r", at=3, new_id="f")
    copies = {run.status: run for run in children(store) if run.parent == "f"}
    assert copies.keys() == {"succeeded", "failed"} and copies["succeeded"].result == first
    assert store.resume("f", main).result[0] == first and store.verify().ok


@pytest.fixture
def restored(store, ran):
    """A run that sent after the backup, itself and in a child. Gives the store and its workflow."""

    def make(reconciles=False, queue=None, **options):
        def look_up(to):
            if wakelog.current().idempotency_key not in ran:
                raise wakelog.NotDone

        @wakelog.step(once=True, version=0, reconcile=look_up if reconciles else None)
        async def send(to):
            ran.append(wakelog.current().idempotency_key)

        @wakelog.workflow
        async def part():
            await send("child")

        @wakelog.workflow
        async def main():
            await wakelog.receive("go")
            await asyncio.gather(send("own"), wakelog.child(part, queue=queue))
            await wakelog.receive("more")
            await send("new")

        def go_on(it):
            it.resume("r", main)
            for child in it.runs("queued"):
                it.resume(child.id, part)
            return it.resume("r", main)

        store.run(main, run_id="r"), store.signal("r", "go"), store.tokens.issue("ada")
        store.backup("backups")
        go_on(store)
        wakelog.restore("backups", place := another_store("restored"), **options)
        opened.append(wakelog.open(place))
        opened[-1].signal("r", "more")
        return opened[-1], go_on

    opened = []
    yield make
    opened[0].close()


@pytest.mark.parametrize("queue", [None, "far"])
def test_after_a_restore_each_new_effect_is_in_doubt_until_the_run_is_cleared(restored, ran, queue):
    store, go_on = restored(queue=queue)
    assert "--clear" in go_on(store).reason and len(ran) == 2 and not store.tokens.all()
    store.resolve("r", 2, action="result", result=None)
    assert "after the backup" in go_on(store).reason and len(ran) == 2
    store.resolve("r", action="clear", note="the child's mail bounced")
    assert go_on(store).status == "succeeded" and len(ran) == 4 and store.verify().ok
    with pytest.raises(wakelog.Conflict, match="nothing to clear"):
        store.resolve("r", action="clear")


@pytest.mark.parametrize("queue", [None, "far"])
def test_or_until_reconcile_settles_it(restored, ran, queue):
    store, go_on = restored(reconciles=True, queue=queue)
    assert go_on(store).status == "succeeded" and len(ran) == len(set(ran)) == 3


@pytest.mark.parametrize("how", ["resumed", "forked", "in a child"])
def test_a_run_that_had_succeeded_may_have_gone_on_after_the_backup(project, how):
    project.write(
        """
        @wakelog.step(once=True)
        def send(word):
            note(word)

        @wakelog.workflow
        async def part():
            await send("first")
            # more

        @wakelog.workflow
        async def main():
            await wakelog.child(part)
            # the end
        """
    )
    project.run()
    project.store.backup("backups")
    project.edit("# more" if how == "in a child" else "# the end", 'await send("second")')
    assert project.resume().status == "succeeded" and project.ran() == ["first", "second"]
    wakelog.restore("backups", place := another_store("restored"))
    with wakelog.open(place) as store:
        run_id, main = store.fork("r").id if how == "forked" else "r", project.load().main
        assert "after the backup" in store.resume(run_id, main).reason and not project.ran()
        store.resolve(run_id, action="clear")
        assert store.resume(run_id, main).status == "succeeded" and project.ran() == ["second"]
        assert store.verify().ok


def test_a_store_that_was_only_moved_doubts_nothing(restored):
    store, go_on = restored(moved=True)
    assert go_on(store).status == "succeeded" and len(store.tokens.all()) == 1


@pytest.mark.parametrize(
    ("facts", "chosen"),
    [
        ("", "INLINE"),
        ("wants_queue", "ENQUEUE"),
        ("wants_queue has_unmatched_effects", "INLINE"),
        ("wants_queue exists", "INLINE"),
        ("exists has_queue", "WATCH"),
        ("exists has_queue has_unmatched_effects", "WATCH"),
        ("exists has_queue ran_inline", "INLINE"),
        ("exists has_queue is_taken_back", "INLINE"),
        ("exists has_queue starts_over", "INLINE"),
        ("exists has_queue starts_over wants_queue is_taken_back", "ENQUEUE"),
        ("exists has_queue was_cancelled_with_parent", "ENQUEUE"),
        ("exists has_queue was_cancelled_with_parent has_unmatched_effects", "INLINE"),
    ],
)
def test_where_a_child_runs(facts, chosen):
    given = PlacementFacts(*(name in facts.split() for name in PlacementFacts._fields))
    asked = given._replace(has_unmatched_effects=lambda: given.has_unmatched_effects)
    assert place(asked) is Placement[chosen]
