"""Defects that the fault simulation found, each cut down to what it takes."""

import asyncio
import threading
import time

import pytest

import wakelog
from rig import sql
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
