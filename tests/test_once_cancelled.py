"""A `once` step that the workflow stops waiting for, and that turns out to have done nothing."""

import asyncio

import pytest

import wakelog


def not_done(*_):
    raise wakelog.NotDone


@pytest.mark.parametrize("how", ["raises NotDone", "is reconciled"])
def test_an_effect_that_was_cancelled_undone_runs_when_it_is_wanted_again(store, ran, how):
    @wakelog.step(once=True, reconcile=not_done, version=0)
    async def send():
        try:
            await asyncio.sleep(0 if "mended" in ran else 60)
        except asyncio.CancelledError:
            if how == "raises NotDone":
                raise wakelog.NotDone from None
            raise
        ran.append("sent")

    @wakelog.step(version=0)
    async def sibling():
        await asyncio.sleep(0.05)
        if "mended" not in ran:
            raise OSError("down")

    @wakelog.workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(send()), group.create_task(sibling())

    assert store.run(main, run_id="r").status == "failed"
    ran.append("mended")
    assert (store.resume("r", main).status, ran) == ("succeeded", ["mended", "sent"])


def test_leave_to_retry_a_loser_is_no_leave_to_repeat_its_fallback(store, ran):
    @wakelog.step(once=True, version=0)
    async def charge():
        ran.append("began")
        await asyncio.sleep(60 if ran == ["began"] else 0)
        ran.append("charged")

    @wakelog.workflow
    async def main(patience):
        if (await wakelog.race(charge(), wakelog.sleep(patience)))[0]:
            await charge()

    assert "in doubt" in store.run(main, {"patience": 0.2}, run_id="r").reason
    store.resolve("r", action="retry")
    assert store.resume("r", main).status == "succeeded"
    assert "may repeat" in store.resume("r", main, args={"patience": 30}).reason
    assert ran.count("charged") == 1


def test_a_replay_holds_the_cancellation_for_as_long_as_it_was_held(store, ran):
    async def until(word):
        while word not in ran:
            await asyncio.sleep(0.005)

    async def look_up():
        ran.append("looking")
        await until("sibling")
        raise wakelog.NotDone

    @wakelog.step(once=True, reconcile=look_up, version=0)
    async def send():
        ran.append("sending")
        await asyncio.sleep(60)

    wait_for = wakelog.step(name="wait_for", version=0)(until)

    @wakelog.workflow
    async def main():
        ran.clear()

        async def give_up():
            task = asyncio.create_task(send())
            await wait_for("sending")
            task.cancel()
            await asyncio.wait([task])
            ran.append("gave up")

        async def sibling():
            await wait_for("looking")
            ran.append("sibling")

        await asyncio.gather(give_up(), sibling())

    store.run(main, run_id="r")
    assert ran[-2:] == ["sibling", "gave up"]
    assert (store.resume("r", main).executed, ran) == (0, ["sibling", "gave up"])


def test_a_cancellation_is_settled_in_the_audit_and_uses_up_no_retry(store, ran):
    @wakelog.step(once=True, reconcile=not_done, retries=1, backoff=0, version=0)
    async def send():
        ran.append("try")
        await asyncio.sleep(60 if len(ran) == 1 else 0)
        if len(ran) == 2:
            raise wakelog.NotDone

    @wakelog.workflow
    async def main(patience):
        return await wakelog.race(send(), wakelog.sleep(patience))

    assert store.run(main, {"patience": 0.2}, run_id="r").result == (1, None)
    assert {finding.recovered for finding in store.audit("r").findings} == {True}
    assert store.resume("r", main, args={"patience": 30}).result == (0, None)
