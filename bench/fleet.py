"""Workers on PostgreSQL: directly, through PgBouncer and with Temporal. Needs `make services`."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import psycopg

import wakelog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import services

RUNS, WORKERS, SAMPLES = 600, 2, 30


@wakelog.step
async def work(number):
    return {"number": number, "at": time.time(), "text": "x" * 160}


@wakelog.workflow
async def job():
    results = [await work(number) for number in range(3)]
    return results[0]["at"]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def delay_of_a_start(store):
    time.sleep(0.1)
    began, run = time.time(), store.start(job)
    wait_until(lambda: store.get(run.id).status == "succeeded")
    return store.get(run.id).result - began


def measure(title, server, admin, **settings):
    schema = f"bench_{os.urandom(4).hex()}"
    os.environ.update(WAKELOG_STORE=f"{server}?schema={schema}", **settings)
    command = [sys.executable, "-m", "wakelog", "worker", __file__]
    with wakelog.open() as store:
        journal = store._storage.journal
        for _ in range(RUNS):
            store.start(job)
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(WORKERS)]
        try:
            wait_until(lambda: time.sleep(0.2) or journal.counts().get("succeeded") == RUNS)
            ends = sorted(run.updated_at for run in store.runs())
            delays = sorted(1000 * delay_of_a_start(store) for _ in range(SAMPLES))
            memory = psutil.Process(workers[0].pid).memory_info().rss
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()
        print(
            f"{title}: {RUNS / (ends[-1] - ends[0]).total_seconds():.0f} runs a second; "
            f"start to first step {statistics.median(delays):.0f} ms ({delays[0]:.0f}-"
            f"{delays[-1]:.0f}); {memory >> 20} MB a worker; "
            f"{journal.size() / (RUNS + SAMPLES) / 1000:.1f} kB a run"
        )
    admin.execute(f"DROP SCHEMA {schema} CASCADE")


if __name__ == "__main__":
    found = {name: server["address"] for name, server in services.running().items()}
    if not found.keys() >= {"postgres", "pgbouncer", "temporal"}:
        sys.exit("Start the servers first: make services")
    with psycopg.connect(found["postgres"], autocommit=True) as connection:
        measure("PostgreSQL", found["postgres"], connection)
        measure("Through PgBouncer", found["pgbouncer"], connection)
        measure("With Temporal", found["postgres"], connection, WAKELOG_TEMPORAL=found["temporal"])
