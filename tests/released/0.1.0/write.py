"""Wrote the files beside it, with wakelog 0.1.0. A later release gets a folder of its own.

It writes to the working directory: python write.py
"""

import base64
import os
import shutil
import sys
import tempfile
import traceback
import types
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import msgspec

import wakelog
from wakelog.model import clock

SOURCE = Path(__file__).resolve().with_name("flow.py")
KEPT = ("store", "backups", "key", "seal.txt", "bundle.jsonl", "audit.json")


def load() -> types.ModuleType:
    """By a relative path, since runs and tracebacks record it."""
    shutil.copy(SOURCE, "flow.py")
    flow = sys.modules["flow"] = types.ModuleType("flow")
    flow.__file__ = "flow.py"
    exec(compile(SOURCE.read_bytes(), "flow.py", "exec"), vars(flow))
    for name, value in vars(flow).items():
        if isinstance(value, wakelog.Workflow):
            value.origin = msgspec.structs.replace(value.origin, source=f"flow.py:{name}")
    return flow


def without_folders(_: traceback.StackSummary, frame: traceback.FrameSummary, **__: object) -> str:
    return f'  File "{Path(frame.filename).name}", line {frame.lineno}, in {frame.name}\n'


def fill(store: wakelog.Store, flow: types.ModuleType) -> None:
    for name in ("trace", "report", "success", "error"):
        store.policy.set(f"retention.{name}", "forever")
    store.people.add("grace", roles="lead")
    for name in ("finished", "encrypted", "approved", "in_doubt", "failed", "pruned", "erased"):
        store.run(getattr(flow, name), run_id=name)
    store.run(flow.approved, run_id="cancelled")
    store.cancel("cancelled")
    store.start(flow.part, {"words": ["a"]}, run_id="queued")
    store.hold("failed", note="for the auditors")
    store.tracking.track("elsewhere", "job-1", owner="team", retention={"success": "forever"})
    store.tracking.report("elsewhere", "job-1", "succeeded")
    store.prune()
    Path("audit.json").write_text(store.audit("finished").to_json() + "\n", "utf-8")
    store.seal("seal.txt")
    store.export("finished", "bundle.jsonl")


def write() -> None:
    Path("key").write_bytes(base64.b64encode(b"a made-up key, public on purpose") + b"\n")
    os.environ.update(WAKELOG_KEY_FILE="key", MADE_UP_TOKEN="made-up-token-for-the-store")
    with wakelog.open("live") as store:
        fill(store, load())
    shutil.copytree("live", "store", ignore=shutil.ignore_patterns(".gitignore"))
    with wakelog.open("live") as store:  # after the copy, since the store records the path
        store.backup("backups")


if __name__ == "__main__":
    target, now = Path.cwd(), clock.now
    back = now() - datetime(2025, 1, 1, tzinfo=UTC)  # so that no reader's clock is before it
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("platform.node", return_value="example"),
        mock.patch("psutil.Process.username", return_value="ada"),
        mock.patch("wakelog.engine.record.ownership._process_space", return_value="0" * 12),
        mock.patch.object(traceback.StackSummary, "format_frame_summary", without_folders),
        mock.patch.object(clock, "now", lambda: now() - back),
    ):
        os.chdir(scratch)
        write()
        for path in map(Path, KEPT):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, target / path)
        os.chdir(target)
