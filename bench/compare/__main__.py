"""wakelog beside its peers and the floor. Each sample is a new process on a new store.

Tools take turns within each round, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psycopg
from chart import draw
from tools import TOOLS

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "tests"))
import services  # noqa: E402

# For each: its size, its title, and its unit with what to multiply seconds for each item by.
WORKLOADS = {
    "chain": (1000, "steps in a row", "µs a step", 1e6),
    "fanout": (1000, "steps at once", "µs a step", 1e6),
    "many": (300, "runs of 3 steps", "ms a run", 1e3),
    "many16": (300, "runs, 16 at a time", "ms a run", 1e3),
    "replay": (1000, "steps replayed", "µs a step", 1e6),
    "transcript": (200, "turns of a transcript", "µs a turn", 1e6),
    "cold": (1, "step, from the start of Python", "ms", 1e3),
}
SLOW_ROUNDS = 3  # for Temporal, whose samples take up to half a minute


@contextlib.contextmanager
def new_place(tool, on_postgres):
    name, servers = f"bench_{os.urandom(4).hex()}", services.running()
    if tool == "Temporal":
        yield f"{servers['temporal']['address']}/{name}"
    elif on_postgres:
        with psycopg.connect(url := servers["postgres"]["address"], autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name}")
            yield f"{url.rpartition('/')[0]}/{name}"
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/store"


def stored_bytes(place):
    """Of an embedded store, without its write-ahead log."""
    files = [path for path in Path(place).parent.rglob("*") if path.is_file()]
    [database] = (path for path in files if path.name in ("store", "wakelog.db"))
    with contextlib.closing(sqlite3.connect(database)) as connection:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        pages = connection.execute(query).fetchone()[0]
    return pages + sum(path.stat().st_size for path in files if "blobs" in path.parts)


def sample(tool, workload, size, on_postgres):
    with new_place(tool, on_postgres) as place:

        def process(what):
            command = [sys.executable, HERE / "sample.py", tool, place, what, str(size)]
            return subprocess.run(command, stdout=subprocess.PIPE, check=what != "crash").stdout

        if workload in ("replay", "cold"):  # so that the store exists
            process("crash" if workload == "replay" else "cold")
        began = time.time()
        *logged, last = process(workload).decode().splitlines()
        sys.stderr.writelines(f"{tool}: {line}\n" for line in logged)
        figures = json.loads(last)
        figures["seconds"] -= began if workload == "cold" else 0
        if workload == "transcript" and place.startswith("/"):
            figures["stored_mb"] = stored_bytes(place) / 1e6
        return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scale", type=int, default=1, help="times the usual size")
    parser.add_argument("--postgres", action="store_true", help="in place of SQLite")
    parser.add_argument("--chart", help="a PNG file to write")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    tools = given.tool or (["wakelog", "DBOS", "floor"] if given.postgres else list(TOOLS))
    needed = {"temporal"} if "Temporal" in tools else set()
    if not services.running().keys() >= needed | ({"postgres"} if given.postgres else set()):
        parser.error("start the servers first: make services")
    usual = [*WORKLOADS][:4] if given.postgres else [it for it in WORKLOADS if it != "many16"]
    panels = {}
    for workload in given.workloads or usual:
        size, title, unit, factor = WORKLOADS[workload]
        size *= given.scale if workload != "cold" else 1
        samples = defaultdict(list)
        for round in range(given.rounds):
            for tool in tools:
                is_left_out = tool == "Temporal" and round >= SLOW_ROUNDS
                if not is_left_out and (tool, workload) != ("floor", "many16"):
                    samples[tool].append(sample(tool, workload, size, given.postgres))
        print(f"\n{size:,} {title}, in {unit}: median (least to most)")
        panel = panels[f"{size:,} {title}\n{unit}"] = {}
        for tool, taken in samples.items():
            times = sorted(it["seconds"] / size * factor for it in taken)
            panel[tool] = middle, least, most = statistics.median(times), times[0], times[-1]
            others = (
                f"{key} {statistics.median(it[key] for it in taken):.2f}" for key in [*taken[0]][1:]
            )
            print(
                f"  {tool:<22}{middle:>10,.1f} ({least:,.1f} to {most:,.1f})  {', '.join(others)}",
                flush=True,
            )
    if given.chart:
        draw(panels, given.chart)


main()
