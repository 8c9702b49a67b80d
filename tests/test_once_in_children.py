"""Looking for repeats among the `once` steps of children that have not been replayed yet."""

import asyncio

import pytest

import wakelog


@pytest.fixture
def resume_after(store, ran):
    """Runs a child that sends and waits, then resumes with a sibling that has an effect too."""

    def resume(depth, is_sibling_first, queue=None, **edits):
        code = {"child": "ann", "sibling": None}

        @wakelog.step(once=True, version=0)
        async def send(to):
            ran.append(to)

        @wakelog.workflow
        async def part(depth):
            if depth > 1:
                return await wakelog.child(part, {"depth": depth - 1})
            if code["child"]:
                await send(code["child"])
            return await wakelog.receive("go")

        @wakelog.workflow
        async def main():
            async def sibling():
                if code["sibling"]:
                    await send(code["sibling"])

            calls = [sibling(), wakelog.child(part, {"depth": depth}, queue=queue)]
            await asyncio.gather(*(calls if is_sibling_first else reversed(calls)))

        store.run(main, run_id="r")
        for queued in store.runs("queued"):
            store.resume(queued.id, part)
        code |= edits
        return store.resume("r", main)

    return resume


everywhere = pytest.mark.parametrize(
    "where", [(1, True), (1, False), (2, True), (2, False), (1, True, "far")]
)


@everywhere
@pytest.mark.parametrize(("child", "sibling"), [("Ann", "bob"), (None, "ann")])
def test_an_effect_that_is_edited_or_moved_out_is_not_repeated(
    resume_after, ran, where, child, sibling
):
    assert "may repeat" in resume_after(*where, child=child, sibling=sibling).reason
    assert ran == ["ann"]


@everywhere
def test_an_effect_that_still_matches_holds_up_no_sibling(resume_after, ran, where):
    assert (resume_after(*where, sibling="bob").status, ran) == ("waiting", ["ann", "bob"])
