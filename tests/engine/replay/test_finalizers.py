"""The garbage collector runs other people's code in the middle of ours."""

import ast
import asyncio
import gc
import weakref

import openai
import pytest

import wakelog
from wakelog.identity.syntax import Parsed

GARBAGE = []


def collect():
    GARBAGE.clear()
    gc.collect()


@wakelog.step
def pay():
    return "paid"


@wakelog.workflow
async def main():
    collect()
    result = await asyncio.create_task(pay())
    await wakelog.receive("go")
    return result


def leave_a_client():
    """Its finalizer starts a task on whichever loop is running."""
    cycle = [openai.AsyncOpenAI(api_key="made-up", base_url="http://127.0.0.1:9")]
    cycle.append(cycle)
    GARBAGE.append(cycle)


@pytest.mark.parametrize("when", ["run", "resume"])
def test_a_client_that_is_collected_in_the_body_shifts_no_branch(store, when):
    if when == "run":
        leave_a_client()
    store.run(main, run_id="r")
    store.signal("r", "go")
    if when == "resume":
        leave_a_client()
    run = store.resume("r", main)
    assert (run.status, run.executed, run.reused) == ("succeeded", 0, 1)


def test_nor_does_it_in_a_plan(store):
    store.run(main, run_id="r")
    before = store.plan("r", main)
    leave_a_client()
    assert store.plan("r", main) == before and not GARBAGE


def test_a_step_that_leads_back_to_itself_is_freed_with_what_it_holds():
    class Service:
        def __init__(self):
            self.ask = wakelog.step(lambda: len(vars(self)), name="ask")

    service = weakref.ref(Service())
    gc.collect()
    assert service() is None


def test_a_parse_survives_another_in_its_middle():
    class Interloper:
        def __del__(self):
            parsed.append(ast.parse("1"))

    parsed = []
    gc.collect()
    garbage = Interloper()
    garbage.cycle = garbage
    del garbage
    assert len(Parsed("x = [1]\n" * 2000).tree.body) == 2000 and parsed
