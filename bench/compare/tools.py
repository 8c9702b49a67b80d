"""Each tool at its quickest setting that makes a step's result durable before the next step.

A tool is a function of the store's place. Having imported what it needs, it gives `open`, which
gives `run(shape, size, run_id)` and `resume(size, run_id)`. A shape is chain, fanout or transcript.
"""

import json
import sqlite3
from functools import partial

import job


def floor(place):
    """No engine at all: a synced insert for each step in a row, or one commit for a fan-out."""

    def open():
        if "://" in place:
            import psycopg

            database, mark = psycopg.connect(place, autocommit=True), "%s"
        else:
            database = sqlite3.connect(place, isolation_level=None, check_same_thread=False)
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            mark = "?"
        columns = "run TEXT, number INT, result TEXT, PRIMARY KEY (run, number)"
        database.execute(f"CREATE TABLE IF NOT EXISTS results ({columns})")
        insert = f"INSERT INTO results VALUES ({mark}, {mark}, {mark})"

        def run(shape, size, run_id, first=0):
            work = job.turn if shape == "transcript" else job.step
            rows = ((run_id, number, json.dumps(work(number))) for number in range(first, size))
            if shape == "fanout":
                database.execute("BEGIN")
                database.cursor().executemany(insert, rows)
                database.execute("COMMIT")
            for row in rows:
                database.execute(insert, row)

        def resume(size, run_id):
            stored = database.execute(f"SELECT result FROM results WHERE run = {mark}", [run_id])
            run("chain", size, run_id, len([json.loads(text) for (text,) in stored]))

        return run, resume

    return open


def wakelog(place, plain=False):
    import wakelog

    async def async_step(number):
        return job.step(number)

    async def async_turn(transcript):
        return job.turn(transcript)

    step = wakelog.step(job.step if plain else async_step)
    turn = wakelog.step(job.turn if plain else async_turn)

    @wakelog.workflow
    async def flow(shape, size):
        transcript = []
        if shape == "fanout":
            await wakelog.parallel(map(step, range(size)))
        for number in range(size if shape != "fanout" else 0):
            if shape == "chain":
                await step(number)
            else:
                transcript.append(await turn(transcript))

    def open():
        store = wakelog.open(place)
        return (
            lambda shape, size, id: (
                store.run(flow, {"shape": shape, "size": size}, run_id=id).result
            ),
            lambda size, id: store.resume(id, flow).result,
        )

    return open


def dbos(place):
    import asyncio

    from dbos import DBOS, SetWorkflowID

    if "://" not in place:
        sqlite3.connect(place).execute("PRAGMA journal_mode = WAL").connection.close()
    url = place if "://" in place else f"sqlite:///{place}"
    quiet = {"run_admin_server": False, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, "application_version": "1", **quiet})
    step, turn = DBOS.step()(job.step), DBOS.step()(job.turn)

    @DBOS.step()
    async def async_step(number):
        return job.step(number)

    @DBOS.workflow()
    async def at_once(size):
        await asyncio.gather(*map(async_step, range(size)))

    @DBOS.workflow()
    def in_a_row(shape, size):
        transcript = []
        for number in range(size):
            step(number) if shape == "chain" else transcript.append(turn(transcript))

    loop = asyncio.new_event_loop()

    def run(shape, size, run_id):
        with SetWorkflowID(run_id):
            loop.run_until_complete(at_once(size)) if shape == "fanout" else in_a_row(shape, size)

    def open():
        DBOS.launch()  # which also resumes what was interrupted
        return run, lambda size, run_id: DBOS.retrieve_workflow(run_id).get_result()

    return open


def langgraph(place, build):
    from langgraph.checkpoint.sqlite import SqliteSaver

    def open():
        saver = SqliteSaver(sqlite3.connect(place, check_same_thread=False))
        saver.setup()
        app = compile_with(saver)

        def invoke(state, size, run_id):
            config = {"configurable": {"thread_id": run_id}, "recursion_limit": size + 9}
            app.invoke(state, config, durability="sync")

        return (
            lambda shape, size, id: invoke({"shape": shape, "size": size, "done": 0}, size, id),
            partial(invoke, None),
        )

    compile_with = build()
    return open


def _functional():
    from langgraph.func import entrypoint, task

    step, turn = task(job.step), task(job.turn)

    def flow(state):
        transcript = []
        if state["shape"] == "fanout":
            for future in list(map(step, range(state["size"]))):
                future.result()
        for number in range(state["size"] if state["shape"] != "fanout" else 0):
            if state["shape"] == "chain":
                step(number).result()
            else:
                transcript.append(turn(transcript).result())

    return lambda saver: entrypoint(checkpointer=saver)(flow)


def _graph():
    import itertools
    from typing import Annotated, TypedDict

    from langgraph.channels import DeltaChannel
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Send

    class State(TypedDict):
        shape: str
        size: int
        done: int
        result: dict
        results: Annotated[list, list.__add__]
        transcript: Annotated[list, DeltaChannel(lambda old, new: [*itertools.chain(old, *new)])]

    def route(state):
        if state["shape"] == "fanout":
            return [Send("fanout", {"done": number}) for number in range(state["size"])]
        return state["shape"] if state["done"] < state["size"] else END

    graph = StateGraph(State)
    graph.add_node("fanout", lambda it: {"results": [job.step(it["done"])]})
    graph.add_node("chain", lambda it: {"result": job.step(it["done"]), "done": it["done"] + 1})
    graph.add_node(
        "talk", lambda it: {"transcript": [job.turn(it["transcript"])], "done": it["done"] + 1}
    )
    for node in (START, "chain", "talk"):
        graph.add_conditional_edges(node, lambda it: _renamed(route(it)))
    return lambda saver: graph.compile(checkpointer=saver)


def _renamed(target):
    return "talk" if target == "transcript" else target  # a node cannot be named like a channel


def temporal(place):
    """With activities. Local activities are quicker, but a crash repeats finished ones."""
    import temporal_flow

    return partial(temporal_flow.open, *place.split("/"))


TOOLS = {
    "wakelog": wakelog,
    "wakelog, def steps": partial(wakelog, plain=True),
    "LangGraph functional": partial(langgraph, build=_functional),
    "LangGraph graph": partial(langgraph, build=_graph),
    "DBOS": dbos,
    "Temporal": temporal,
    "floor": floor,
}
