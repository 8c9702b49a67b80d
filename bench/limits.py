"""Each size limit, just within and just past, under caps: python bench/limits.py [NAME ...]

Every try is a process of its own. It exits 1 if an outcome is not the one that is documented.
"""

import contextlib
import http.client
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import wakelog

CAP_BYTES, CAP_SECONDS = 8 << 30, 300
Case = Callable[[wakelog.Store, int], object]
CASES: dict[str, tuple[Case, dict[int, str]]] = {}


def limit(expected: dict[int, str]) -> Callable[[Case], Case]:
    """Registers a case, with the outcome that each size should have."""
    return lambda case: CASES.setdefault(case.__name__, (case, expected))[0]


def outcome(attempt: Callable[[], object]) -> str:
    try:
        return str(attempt())
    except (wakelog.WakelogError, MemoryError) as error:
        return type(error).__name__


def run(store: wakelog.Store, body: Callable[[], object], **options: object) -> wakelog.Run:
    @wakelog.workflow(**options)
    async def main():
        return await body()

    done = store.run(main)
    if done.status == "failed":
        _ = done.result
    return done


def round_trip(store: wakelog.Store, make: Callable[[], object]) -> str:
    @wakelog.workflow
    async def main():
        return len(await wakelog.step(make, version=1)())

    length = store.run(main, run_id="r").result
    return "replayed" if store.resume("r", main).result == length else "changed"


@limit({1 << 30: "replayed", (1 << 30) + 1: "UnstorableValue"})
def value_bytes(store, size):
    return round_trip(store, lambda: "x" * (size - len('""')))


@limit({200: "replayed", 201: "UnstorableValue"})
def value_depth(store, size):
    """An empty list inside that many others."""
    return round_trip(store, lambda: json.loads("[" * size + "[]" + "]" * size))


@limit({200: "12 accepted", 201: "12 UsageError"})
def name_characters(store, size):
    name = "n" * size
    uses = [
        lambda: store.start(descend, {"levels": 0}, run_id=name),
        lambda: wakelog.step(name=name)(lambda: None),
        lambda: run(store, wakelog.now, name=name),
        lambda: run(store, lambda: wakelog.receive(name)),
        lambda: run(store, lambda: wakelog.patched(name)),
        lambda: run(store, lambda: wakelog.approval(name)),
        lambda: run(store, lambda: wakelog.approval("a", role=name)),
        lambda: store.people.add(name),
        lambda: run(store, lambda: wakelog.publish(name, 1)),
        lambda: store.tracking.track(name, "i"),
        lambda: store.tracking.track("p", name),
        lambda: store.tracking.track("p", "i", owner=name),
    ]
    found = [outcome(lambda use=use: (use(), "accepted")[1]) for use in uses]
    return ", ".join(f"{found.count(it)} {it}" for it in dict.fromkeys(found))


@limit({36_500: "waiting", 36_501: "UsageError"})
def duration_days(store, size):
    return run(store, lambda: wakelog.sleep(timedelta(days=size))).status


@limit({100_000: "100,000 kept, 0 missing", 100_001: "100,000 kept, 1 missing"})
def evidence_files(store, size):
    Path("files").mkdir()
    for number in range(size):
        Path("files", str(number)).write_text(f"{number}")
    done = run(store, wakelog.step(lambda: None, evidence="files"))
    return "{kept:,} kept, {missing} missing".format(**store.describe(done.id)["evidence"])


def audited(*lines: str) -> str:
    start, end = {"type": "thread.started"}, {"type": "turn.completed"}
    with Path("trace").open("w") as file:
        file.writelines(f"{line}\n" for line in (json.dumps(start), *lines, json.dumps(end)))
    audit = wakelog.audit_files("trace")
    return f"{len(audit.findings):,} listed, {audit.coverage[0].status}"


@limit({256 << 20: "1 listed, complete", (256 << 20) + 1: "0 listed, partial"})
def trace_line_bytes(store, size):
    return audited('{"type":"error","message":"'.ljust(size - 2, "x") + '"}')


@limit({50_000: "50,000 listed, complete", 50_001: "50,000 listed, partial"})
def trace_findings(store, size):
    return audited(*['{"type":"error","message":"no"}'] * size)


@wakelog.workflow
async def descend(levels: int) -> str:
    return await wakelog.child(descend, {"levels": levels - 1}) if levels else "succeeded"


@limit({50: "succeeded", 51: "UsageError"})
def child_depth(store, size):
    return store.run(descend, {"levels": size}).result


@limit({2000: "4 whole, 0 cut", 2001: "0 whole, 4 cut"})
def text_characters(store, size):
    @wakelog.step
    def fail():
        wakelog.emit("x" * size)
        raise ValueError("x" * (size - len("ValueError: ")))

    with contextlib.suppress(ValueError):
        run(store, fail, goal="x" * size)
    [failed] = store.runs()
    said = [it[key] for it in store.events(failed.id) for key in ("text", "error") if key in it]
    texts = [text for text in (failed.goal, failed.reason, *said) if len(text) == 2000]
    cut = sum(text.endswith("…") for text in texts)
    return f"{len(texts) - cut} whole, {cut} cut"


@limit({8 << 20: "status 204", (8 << 20) + 1: "status 413"})
def request_bytes(store, size):
    waiting = run(store, lambda: wakelog.receive("go"))
    headers = {"Authorization": f"Bearer {store.tokens.issue('ann', 'all')}"}
    headers["Content-Type"] = "application/json"
    body = '{"name":"go","value":"'.ljust(size - 2, "x") + '"}'
    argv = [sys.executable, "-m", "wakelog", "serve", "--port=0", "--json", "--store=store"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            address = urlsplit(json.loads(server.stdout.readline())["url"]).netloc
            connection = http.client.HTTPConnection(address)
            connection.request("POST", f"/api/runs/{waiting.id}/signal", body, headers)
            return f"status {connection.getresponse().status}"
        finally:
            server.terminate()


@limit({2000: "accepted", 2001: "UsageError"})
def note_characters(store, size):
    run(store, lambda: wakelog.approval("go"))
    store.approvals.approve(store.approvals.pending()[0].id, note="x" * size)
    return "accepted"


@limit({256: "256 done, 256 at once", 257: "257 done, 256 at once"})
def threads(store, size):
    inside, counts, lock = set(), [], threading.Lock()

    @wakelog.step
    def work(number):
        with lock:
            inside.add(number)
            counts.append(len(inside))
        time.sleep(3)
        inside.remove(number)

    done = run(store, lambda: wakelog.parallel(map(work, range(size))))
    return f"{done.executed} done, {max(counts)} at once"


@limit({29: "written", 31: "StorageError"})
def lock_seconds(store, size):
    hold = (
        "import apsw, time; c = apsw.Connection('store/wakelog.db'); c.execute('BEGIN IMMEDIATE')"
    )
    argv = [sys.executable, "-c", f"{hold}; print(flush=True); time.sleep({size})"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        store.people.add("ann")
    return "written"


def try_here(name: str, size: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    with wakelog.open("store") as store:
        found = outcome(lambda: CASES[name][0](store, size))
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([found, f"{max(it.ru_maxrss for it in used) >> 10:,}"]))  # KiB on Linux


def try_apart(name: str, size: int) -> tuple[str, str, float]:
    argv = [sys.executable, str(Path(__file__).resolve()), "--here", name, str(size)]
    env = {key: value for key, value in os.environ.items() if not key.startswith("WAKELOG_")}
    with tempfile.TemporaryDirectory() as folder:
        began, env["WAKELOG_KEY_FILE"] = time.monotonic(), f"{folder}/key"
        with subprocess.Popen(
            argv, cwd=folder, env=env, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                out = process.communicate(timeout=CAP_SECONDS)[0]
                found, peak = json.loads(out) if out else (f"exit {process.returncode}", "")
            except subprocess.TimeoutExpired:
                found, peak = "out of time", ""
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return found, peak, time.monotonic() - began


def main(names: list[str]) -> bool:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"There is no case {', '.join(unknown)}. There is: {', '.join(CASES)}.")
    print("| Case | Size | Outcome | Seconds | Peak MiB |\n|---|--:|---|--:|--:|")
    holds = True
    for name in names or CASES:
        for size, expected in CASES[name][1].items():
            found, peak, seconds = try_apart(name, size)
            holds &= found == expected
            found += f" (**expected {expected}**)" * (found != expected)
            print(f"| `{name}` | {size:,} | {found} | {seconds:.1f} | {peak} |", flush=True)
    return holds


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        try_here(sys.argv[2], int(sys.argv[3]))
    else:
        sys.exit(not main(sys.argv[1:]))
