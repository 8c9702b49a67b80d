"""A user's folder: one workflow file that can be edited, loaded here, or run in real processes."""

import contextlib
import contextvars
import importlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import threading
import time
import types
import weakref
from pathlib import Path
from unittest import mock

import apsw
import psycopg
import pytest

import wakelog.cli
from wakelog.engine.calls import decorators
from wakelog.engine.replay import definition
from wakelog.model import secrets

signal.SIGKILL = getattr(signal, "SIGKILL", 9)

RELEASE = "14d7cf1"
ROOT = Path(__file__).parents[1]
ALL_KNOWN = {"unpriced_tokens": 0, "unknown_requests": 0}  # of what was spent
# The commands that only read or record, and import no file of the user's.
IN_PROCESS = {
    *("list", "show", "why", "log", "diff", "cost", "audit", "atif", "evidence", "published"),
    *("stream", "state", "signal", "cancel", "pause", "unpause", "hold", "tracking"),
    *("approvals", "approve", "reject", "revoke", "people", "tokens", "policy", "keys"),
    *("verify", "seal", "export", "backup", "restore", "activate", "drill"),
}

PRELUDE = """\
import asyncio, os, signal, time
from pathlib import Path
import wakelog

HERE = Path(__file__).parent
signal.SIGKILL = getattr(signal, "SIGKILL", 9)

def note(word):
    with open(HERE / "ran.txt", "a") as file:
        file.write(f"{word}\\n")

def flag(name):
    return os.access(HERE / name, os.F_OK)  # which is no read, so that a new flag is no edit

def die_if(name):
    if flag(name):
        os.kill(os.getpid(), signal.SIGKILL)

def die_at_commit_point(survive):
    "There is a point just before and one just after every commit."
    points = iter(range(survive))

    def point():
        if next(points, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    def make_mortal(owner, name):
        commit = getattr(owner, name)

        def mortal(*args, **options):
            point()
            result = commit(*args, **options)
            point()
            return result

        setattr(owner, name, mortal)

    if os.environ.get("WAKELOG_STORE", "").startswith("postgresql"):
        from wakelog.storage.postgres.journal import PostgresJournal, Server
        make_mortal(PostgresJournal, "_commit_group")
        make_mortal(Server, "transact")
    else:
        from wakelog.storage.sqlite.journal import SqliteJournal
        make_mortal(SqliteJournal, "_transact")

"""


class Process(subprocess.Popen):
    """On Windows, `os.kill` ends a process at once with the signal's number as its status."""

    def __setattr__(self, name, value):
        is_killed = name == "returncode" and value == signal.SIGKILL and os.name == "nt"
        super().__setattr__(name, -value if is_killed else value)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def types_of(store, run_id):
    return [event["type"] for event in store.events(run_id)]


def calls_of(store, run_id):
    return store.describe(run_id)["calls"]


def children(store):
    return [run for run in store.runs() if run.parent]


def is_embedded(store):
    return "://" not in store.location


def sql(store, statement, *values):
    """One value, one row, or a list of either."""
    if not is_embedded(store):
        rows = [
            row[0] if len(row) == 1 else row
            for row in store._storage.journal.read(statement, *values)
        ]
        return rows if rows[1:] else rows[0] if rows else None
    connection = apsw.Connection(f"{store.location}/wakelog.db")
    connection.set_busy_timeout(10_000)  # a live run may be committing
    try:
        return connection.execute(statement, values).get
    finally:
        connection.close()


def holds(folder, marker):
    """The files under a folder, and the tables that stand in for its store, with these bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    found = [path for path in files if marker in path.read_bytes()]
    is_the_store = "://" in str(folder) or Path(".wakelog").resolve().is_relative_to(
        Path(folder).resolve()
    )
    if is_the_store and (url := os.environ.get("WAKELOG_STORE", "")).startswith("postgresql"):
        server, _, schema = url.partition("?schema=")
        with psycopg.connect(server) as connection:
            query = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
            for (table,) in connection.execute(query, [schema]).fetchall():
                with connection.cursor().copy(f"COPY {schema}.{table} TO STDOUT BINARY") as rows:
                    found += [table] * (marker in b"".join(rows))
    return found


def another_store(name):
    """Where to make one more store of the kind under test."""
    url = os.environ.get("WAKELOG_STORE", "")
    return f"{url}_{name}" if url.startswith("postgresql") else name


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def blob_names(store):
    if not is_embedded(store):
        return {name for (name,) in store._storage.journal.read("SELECT blob FROM chunks")}
    return {path.name for path in Path(store.location).glob("blobs/**/*") if path.is_file()}


@contextlib.contextmanager
def _redirected(name, descriptor, file):
    """Point a standard stream at a file, for Python's own writes and for those of the system."""
    saved, mode = os.dup(descriptor), "r" if name == "stdin" else "w"
    os.dup2(file.fileno(), descriptor)
    try:
        with (
            open(descriptor, mode, encoding="utf-8", closefd=False) as stream,
            mock.patch.object(sys, name, stream),
        ):
            yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


@contextlib.contextmanager
def _without_modules_of(folder):
    """Hide the modules that came from a folder, and afterwards forget those that came meanwhile."""

    def take_out():
        files = {
            name: getattr(module, "__dict__", {}).get("__file__")
            for name, module in sys.modules.copy().items()
        }
        own = [name for name, file in files.items() if str(file).startswith(f"{folder}{os.sep}")]
        return {name: sys.modules.pop(name) for name in own}

    hidden = take_out()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(hidden)


def run_in_process(folder, words):
    """Run the command line here, and give its exit status, its output and its errors.

    Like a new process, it knows none of the workflows, steps and secrets that the test has met, and
    none of the folder's modules. What it changes of the process is put back.
    """
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        with contextlib.ExitStack() as stack:
            for surrounding in (
                contextlib.chdir(folder),
                _without_modules_of(folder),
                mock.patch.object(sys, "argv", ["wakelog", *map(str, words)]),
                mock.patch.object(sys, "path", list(sys.path)),
                mock.patch.dict(os.environ),
                mock.patch.object(logging.root, "handlers", []),
                mock.patch.object(definition, "_defined", {}),
                mock.patch.object(decorators, "_definitions", weakref.WeakKeyDictionary()),
                mock.patch.object(secrets, "_known", secrets._Known()),
                _redirected("stdin", 0, stack.enter_context(Path(os.devnull).open())),
                _redirected("stdout", 1, out),
                _redirected("stderr", 2, err),
            ):
                stack.enter_context(surrounding)
            try:
                contextvars.Context().run(wakelog.cli.main)
            except SystemExit as ending:
                status = ending.code or 0
        return status, _text_of(out), _text_of(err)


def _text_of(file):
    file.seek(0)
    return file.read().decode().replace("\r\n", "\n")


def _checked(expected, status, out, err):
    assert expected in (status, None), f"{status}: {out}{err}"
    assert "Traceback" not in err, err
    return types.SimpleNamespace(out=out, err=err, status=status)


def _is_alone():
    """Whether no worker or background call of the test would see the process being changed."""
    return all(
        thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()
    )


def empty_module(name, file):
    """Make a module for a file's code to be executed in."""
    module = types.ModuleType(name)
    module.__file__ = str(file)
    del module.__spec__  # Python 3.15 warns of one that is None, when it makes a traceback.
    return module


class Project:
    def __init__(self, folder, store, *, always_spawns=False):
        self.folder, self.store, self._always_spawns = folder, store, always_spawns
        self.file = folder / "flow.py"
        self._processes, self._seen = [], 0

    def write(self, source):
        self.file.write_text(PRELUDE + textwrap.dedent(source))
        return self

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))
        return self

    def load(self):
        module = sys.modules["flow"] = empty_module("flow", self.file)
        exec(compile(self.file.read_bytes(), self.file, "exec"), vars(module))
        return module

    def run(self, args=None, **options):
        return self.store.run(self.load().main, args, run_id="r", **options)

    def resume(self, **options):
        return self.store.resume("r", self.load().main, **options)

    def ran(self):
        """What steps have noted since the last look."""
        words = self._unseen()
        self._seen += len(words)
        return words

    def has_noted(self, word):
        return word in self._unseen()

    def _unseen(self):
        # The file is never emptied, since a live process may be about to write to it.
        path = self.folder / "ran.txt"
        return path.read_text().split("\n")[self._seen : -1] if path.exists() else []

    def set(self, name):
        (self.folder / name).touch()

    def clear(self, name):
        (self.folder / name).unlink()

    def env(self, **more):
        return os.environ | {name: str(value) for name, value in more.items()}

    def python(self, *words, **options):
        options = {"cwd": self.folder, "text": True, "stdin": subprocess.DEVNULL} | options
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        self._processes.append(Process([sys.executable, *map(str, words)], **options))
        return self._processes[-1]

    def use_release(self):
        """Processes with `env=self.released` are 0.1.0's."""
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", RELEASE, "src"], capture_output=True
        )
        if archive.returncode:
            pytest.skip(f"this copy of the repository lacks the commit {RELEASE}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(self.folder / "release", filter="data")
        self.released = self.env(PYTHONPATH=self.folder / "release/src")

    def start(self, *words, **options):
        return self.python("-m", "wakelog", *words, **options)

    def cli(self, *words, status=0, **options):
        """Run a command: in this process if it only reads or records, and else in a real one.

        Options are those of `subprocess.Popen`, and any of them calls for a real process.
        """
        needs_process = self._always_spawns or options or not _is_alone()
        if words and words[0] in IN_PROCESS and not needs_process:
            return self.cli_here(*words, status=status)
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=150)
        return _checked(status, process.returncode, out, err)

    def cli_here(self, *words, status=0):
        """Run any command in this process. With `status=None`, any exit status will do."""
        return _checked(status, *run_in_process(self.folder, words))

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).out)

    def run_until_killed(self, *words):
        self.cli("run", "flow.py:main", "--id", "r", *words, status=-signal.SIGKILL)

    def end_processes(self):
        for process in self._processes:
            process.kill()
            with process:
                pass
        sys.modules.pop("flow", None)


class Modules:
    """A project of several files. Each run imports it afresh, as a new process would."""

    def __init__(self, folder, store):
        self.folder, self.store = folder, store

    def write(self, files):
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return self

    def edit(self, old, new):
        """In the one file that has it."""
        files = (it for it in self.folder.rglob("*") if it.is_file())
        [file] = (it for it in files if old in it.read_text())
        file.write_text(file.read_text().replace(old, new))
        return self

    def load(self, name="flow"):
        self.unload()
        sys.path.insert(0, str(self.folder))
        sys.dont_write_bytecode = True  # which a quick edit of the same length would not outdate
        importlib.invalidate_caches()
        return importlib.import_module(name)

    def unload(self):
        own = {path.stem for path in self.folder.glob("*")}
        for name in [it for it in sys.modules if it.partition(".")[0] in own]:
            del sys.modules[name]
        if str(self.folder) in sys.path:
            sys.path.remove(str(self.folder))
            sys.dont_write_bytecode = False

    def run(self, args=None, run_id="r", **options):
        return self.store.run(self.load().main, args, run_id=run_id, **options)

    def resume(self, **options):
        return self.store.resume("r", self.load().main, **options)

    def plan(self, **options):
        return self.store.plan("r", self.load().main, **options)
