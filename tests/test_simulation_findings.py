"""Defects that the fault simulation found, each cut down to what it takes."""

import asyncio
import signal
import threading
import time
from types import SimpleNamespace

import httpx
import pytest

import wakelog
from rig import eventually, sql, types_of
from wakelog.engine.journal.log import RunLog
from wakelog.engine.live.queueing import requeue
from wakelog.model.rows import STORE_CHAIN


@pytest.mark.own_store
def test_an_owner_frozen_while_renewing_its_lease_starts_no_step(store, monkeypatch, ran):
    journal, real_time = store._storage.journal, time.time
    renew = journal.renew_if_owner

    def renew_and_freeze(*args):
        is_renewed = renew(*args)
        sql(store, "UPDATE runs SET owner = 'far/away/1/0'")
        monkeypatch.setattr(time, "time", lambda: real_time() + 200)
        return is_renewed

    @wakelog.step
    async def slow():
        monkeypatch.setattr(journal, "renew_if_owner", renew_and_freeze)
        monkeypatch.setattr(time, "time", lambda: real_time() + 100)

    @wakelog.step
    async def after():
        ran.append("after")

    @wakelog.workflow
    async def main():
        await slow()
        await after()

    with pytest.raises(wakelog.Busy):
        store.run(main)
    assert ran == []


def test_one_failed_write_of_the_keys_id_loses_no_result(store, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "made-up-for-this-test")
    journal, errors = store._storage.journal, [wakelog.StorageError("The disk is full.")]
    append_locked = journal.append_locked

    def fail_once(run_id, *args, **options):
        if run_id == STORE_CHAIN and errors:
            raise errors.pop()
        append_locked(run_id, *args, **options)

    @wakelog.step
    def header():
        return wakelog.Secret("SOME_TOKEN").reveal()

    @wakelog.workflow
    async def main():
        return len(await header())

    monkeypatch.setattr(journal, "append_locked", fail_once)
    assert store.run(main).result == 21
    assert errors == []


def test_a_child_whose_step_ends_as_its_parent_is_interrupted_does_not_fail(store):
    class Interruption(BaseException):
        pass

    events = [asyncio.Event()]

    @wakelog.step
    async def interrupt():
        await events[0].wait()
        raise Interruption

    @wakelog.step
    async def work():
        asyncio.get_running_loop().call_later(0.01, events[0].set)
        await events[0].wait()

    @wakelog.workflow
    async def inner():
        await work()

    @wakelog.workflow
    async def main():
        await wakelog.parallel([interrupt(), wakelog.child(inner)])

    with pytest.raises(Interruption):
        store.run(main)
    assert [run.status for run in store.runs()] == ["interrupted", "interrupted"]


def test_a_childs_answer_is_not_lost_on_workers_when_the_clock_was_set_back(store, later):
    @wakelog.workflow
    async def inner():
        await wakelog.approval("go")

    @wakelog.workflow
    async def main():
        await wakelog.child(inner)

    store.run(main, run_id="r")
    later(hours=-1)
    store.approvals.approve(store.approvals.pending()[0].id)
    later(hours=0)
    worker = wakelog.Worker(store, main, on_run=lambda _: worker.stop())
    give_up = threading.Timer(5, worker.stop)
    give_up.start()
    worker.run()
    give_up.cancel()
    assert store.get("r").status == "succeeded"


CANCELLED_FAMILY = """
    from wakelog.engine.journal.family import cancel_tree

    @wakelog.step
    async def work():
        "It holds up the loop, so the child's next commit is the first to hear of the cancel."
        if flag("cancel"):
            with wakelog.open() as store:
                cancel_tree(store._storage, "r", "ada")
        die_if("crash")
        return "done"

    @wakelog.step
    def check():
        assert not flag("broken")

    @wakelog.workflow
    async def part():
        return await work()

    async def fall_back(call):
        try:
            return await call
        except wakelog.StepError:
            return "gave up"

    @wakelog.workflow
    async def main(queue=None):
        return (await asyncio.gather(fall_back(wakelog.child(part, queue=queue)), check()))[0]
"""


def test_a_child_that_hears_of_a_cancel_before_its_parent_fails_no_call(project, store):
    project.write(CANCELLED_FAMILY).set("cancel")
    project.run(), project.clear("cancel")
    assert [run.status for run in store.runs()] == ["cancelled"] * 2
    assert "attempt.failed" not in types_of(store, "r")
    assert project.resume().result == "done"


def test_a_cancel_that_a_child_died_before_hearing_ends_with_its_parents(project):
    project.write(CANCELLED_FAMILY).set("cancel"), project.set("crash")
    project.cli("run", "flow.py:main", "--id", "r", status=-signal.SIGKILL)
    project.clear("cancel"), project.clear("crash")
    assert project.resume().status == "cancelled"
    assert project.resume().result == "done"


def test_a_queued_child_that_was_cancelled_with_its_parent_goes_back_in_its_queue(project, store):
    project.write(CANCELLED_FAMILY).set("broken")
    assert project.run({"queue": "far"}).status == "failed"
    store.cancel("r"), project.clear("broken")
    assert [run.status for run in store.runs()] == ["cancelled", "failed"]
    project.run()
    assert [run.status for run in store.runs()] == ["queued", "waiting"]
    project.start("worker", "flow.py")
    eventually(lambda: store.get("r").status == "succeeded")
    assert store.get("r").result == "done" and store.verify().ok


@pytest.mark.own_store
def test_a_queued_child_run_in_a_parent_that_was_taken_over_wakes_the_new_one(store):
    def take_over_the_parent():
        sql(store, "UPDATE runs SET owner = 'far/away/1/0', lease_until = 0 WHERE id = 'r'")
        assert store.run(main, run_id="r").status == "waiting"

    @wakelog.step(version=0)
    async def work():
        if is_broken:
            raise wakelog.Blocked("not yet")
        take_over_the_parent()

    @wakelog.workflow
    async def part():
        await work()

    @wakelog.workflow
    async def main():
        await wakelog.child(part, queue="far")

    is_broken = True
    store.run(main, run_id="r")
    assert store.resume(store.runs("queued")[0].id, part).status == "blocked"
    is_broken = False
    with pytest.raises(wakelog.Busy):
        store.resume("r", main)
    assert types_of(store, "r")[-2:] == ["run.stopped", "run.woken"]


def test_a_child_that_is_queued_again_keeps_the_death_of_its_process(project, store):
    project.write(CANCELLED_FAMILY).set("crash")
    project.run({"queue": "far"})
    (child,) = store.runs("queued")
    project.cli("resume", child.id, status=-signal.SIGKILL)
    parent = SimpleNamespace(fence=lambda: None, log=RunLog.load(store._storage, "r"))
    requeue(RunLog.load(store._storage, child.id), "far", None, parent)
    assert types_of(store, child.id)[-2:] == ["run.interrupted", "run.queued"]


def test_a_branch_that_is_dropped_and_redone_at_once_still_outdates_the_join(store, ran):
    @wakelog.step
    async def work(name):
        ran.append(name)

    @wakelog.workflow
    async def main():
        await wakelog.parallel(map(work, names))
        await work("join")

    names = "ab"
    store.run(main, run_id="r")
    names = "a"
    assert "no longer asked for" in store.resume("r", main, at=2, on_edit="block").reason
    store.resume("r", main)
    assert store.resume("r", main).executed == 0 and ran == ["a", "b", "join", "join"]


def test_what_a_child_spent_before_a_crash_holds_back_its_siblings(project, store):
    project.write("""
        @wakelog.step
        async def costly():
            wakelog.spend(usd=5)

        @wakelog.step
        async def crash():
            die_if("crash")

        @wakelog.step
        async def sibling():
            note("sibling")
            await asyncio.sleep(60 if flag("crash") else 0)

        @wakelog.workflow
        async def part():
            await costly(), await crash()

        @wakelog.workflow
        async def main():
            await wakelog.parallel([sibling(), wakelog.child(part)])
    """).set("crash")
    project.cli("run", "flow.py:main", "--id", "r", status=-signal.SIGKILL)
    project.clear("crash")
    assert project.resume(budget=wakelog.Budget(usd=5)).status == "blocked"
    assert project.ran() == ["sibling"]


def test_a_step_whose_run_can_record_nothing_sends_no_more_requests(store, server, monkeypatch):
    def refuse(*_):
        raise wakelog.StorageError("The disk is full.")

    def fill_the_disk(request):
        monkeypatch.setattr(store._storage.journal, "append_if_owner", refuse)
        return "Go on."

    server.script, has_ended = fill_the_disk, threading.Event()

    @wakelog.step(version=0)
    def converse():
        try:
            for turn in range(5):
                messages = [{"role": "user", "content": str(turn)}]
                httpx.post(
                    f"{server.url}/chat/completions", json={"model": "m", "messages": messages}
                )
        finally:
            has_ended.set()

    @wakelog.workflow
    async def main():
        await converse()

    with pytest.raises(wakelog.StorageError, match="disk is full"):
        store.run(main)
    assert has_ended.wait(60) and len(server.requests) == 1


@pytest.mark.own_store
def test_a_worker_that_cannot_say_that_it_leaves_still_ends_its_warm_runs(store, monkeypatch, ran):
    @wakelog.workflow
    async def main():
        try:
            await wakelog.receive("never")
        finally:
            ran.append("unwound")

    def refuse(_):
        raise wakelog.StorageError("The disk is full.")

    monkeypatch.setattr("wakelog.fleet.duties.Duties.leave", refuse)
    store.start(main)
    worker = wakelog.Worker(
        store, main, on_run=lambda run: run.workflow == "main" and worker.stop()
    )
    worker.run()
    eventually(lambda: ran == ["unwound"])


@pytest.mark.parametrize("group", ["parallel([{}])", "race({})"])
@pytest.mark.parametrize("sent", [[1], [1, 2]])
def test_a_signal_goes_back_from_a_branch_that_is_both_outdated_and_renamed(project, group, sent):
    project.write(
        f"""
        @wakelog.step
        def look_up(word):
            return word

        async def listen(topics):
            return await wakelog.receive("message")

        @wakelog.workflow
        async def main(words):
            topics = await wakelog.parallel([look_up(word) for word in words])
            return (await wakelog.{group.format("listen(topics)")})[-1]
        """
    )
    project.run({"words": "a"})
    for number in sent:
        project.store.signal("r", "message", number)
    assert project.resume().result == 1
    assert project.resume(args={"words": "ab"}).result == 1
    run = project.resume()
    assert (run.result, run.executed) == (1, 0)


def test_a_signal_goes_back_from_an_outdated_task_that_is_no_longer_started(project):
    project.write(
        """
        @wakelog.step
        def look_up(word):
            return word

        @wakelog.workflow
        async def main(words):
            await asyncio.gather(*map(look_up, words))
            return await asyncio.create_task(wakelog.receive("message"))
        """
    )
    project.run({"words": "abc"})
    project.store.signal("r", "message", 1)
    assert project.resume().result == 1
    assert project.resume(args={"words": "z"}).result == 1
    assert project.resume().result == 1 and project.store.verify().ok


def test_a_signal_goes_back_from_an_outdated_task_of_an_executor(project):
    project.write(
        """
        import wakelog.sync as plain

        @plain.step
        def look_up(word):
            return word

        def listen(topics):
            return plain.receive("message")

        @plain.workflow
        def main(words):
            topics = plain.parallel([look_up.bind(word) for word in words])
            with plain.Executor() as pool:
                return pool.submit(listen, topics).result()
        """
    )
    project.run({"words": "a"})
    project.store.signal("r", "message", 1)
    assert project.resume().result == project.resume(args={"words": "ab"}).result == 1
