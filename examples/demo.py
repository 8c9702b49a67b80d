"""`make demo`: sweep a scratch repository, kill the sweep, resume it, edit it, and approve it.

Everything is real: the code is copied from this interpreter's standard library, and every command
shown is run as shown. Nothing is left behind.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

import wakelog

PACKAGES = ("email", "http", "json", "logging", "urllib", "wsgiref", "xml")
KILL_AFTER_STEPS = 30
WAITING = 3  # the exit status of a run that needs a person
OLD_LINE = 'compile(source, path, "exec", dont_inherit=True)'
NEW_LINE = 'compile(source, path, "exec", dont_inherit=True, optimize=2)'


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def start(folder: Path, *words: str) -> subprocess.Popen:
    print(f"$ wakelog {shlex.join(words)}", flush=True)
    command = [sys.executable, "-m", "wakelog", *words, "--store", ".wakelog"]
    # So that the killed step's files, and any key, go with the folder.
    scratch = {"TMPDIR": str(folder), "WAKELOG_KEY_FILE": str(folder / "key")}
    return subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | scratch,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )


def finish(process: subprocess.Popen, lines: int = 100, expected: int = 0) -> None:
    output = process.communicate()[0].decode().splitlines()
    print(*output[:lines], *["  …"] * (len(output) > lines), sep="\n", flush=True)
    if process.returncode != expected:
        sys.exit(f"The command exited with {process.returncode}.")


def make_repository(repo: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__")
    for package in PACKAGES:
        shutil.copytree(Path(sysconfig.get_path("stdlib"), package), repo / package, ignore=ignore)
    git = ["git", "-C", repo, "-c", "user.name=Demo", "-c", "user.email=demo@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-nm", "Copy the packages"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


def finished_steps(store: wakelog.Store) -> dict[int, str]:
    """The name of each call that has a result and has not been superseded, by its number."""
    if not store.runs():
        return {}
    calls = store.describe("demo")["calls"]
    return {
        c["call"]: c["name"] for c in calls if c["state"] == "succeeded" and not c["superseded"]
    }


def tally(steps: dict[int, str]) -> str:
    return ", ".join(f"{name} x{n}" for name, n in Counter(steps.values()).items()) or "nothing"


def resume(folder: Path, store: wakelog.Store) -> None:
    before = finished_steps(store)
    finish(start(folder, "resume", "demo"), expected=WAITING)
    after = finished_steps(store)
    print("Reused:", tally({call: name for call, name in after.items() if call in before}))
    print("Ran:   ", tally({call: name for call, name in after.items() if call not in before}))


def main(folder: Path, store: wakelog.Store) -> None:
    heading(f"1. Sweep a copy of {', '.join(PACKAGES)}, and kill the process midway")
    make_repository(folder / "repo")
    sweeper = Path(shutil.copy(Path(__file__).with_name("lint_sweeper.py"), folder))
    process = start(folder, "run", "lint_sweeper.py:sweep", "repo=repo", "--id", "demo")
    while process.poll() is None and len(finished_steps(store)) < KILL_AFTER_STEPS:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    if process.returncode != -signal.SIGKILL:
        sys.exit("The sweep ended before it could be killed.")
    print(f"\nSIGKILL. The run is {store.get('demo').status}.")
    print("Recorded:", tally(finished_steps(store)))

    heading("2. Resume: finished work is not done again")
    resume(folder, store)

    heading("3. Edit the step `compiles`, and resume: only it and what follows it run again")
    print(f"- {OLD_LINE}\n+ {NEW_LINE}")
    sweeper.write_text(sweeper.read_text("utf-8").replace(OLD_LINE, NEW_LINE), "utf-8")
    finish(start(folder, "resume", "demo", "--plan"), lines=4)
    resume(folder, store)

    heading("4. It asks before it commits. The demo answers for you, through the real command")
    finish(start(folder, "approvals"), lines=16)
    [request] = store.approvals.pending("demo")
    finish(start(folder, "approve", request.id, "--note", "answered by the demo"))
    finish(start(folder, "resume", "demo"), lines=4)
    if left := store.get("demo").result["open"]:
        print(f"Stuck on {left} findings that ruff cannot fix. With fixer=, an agent tries them.")

    heading("5. What the record says")
    finish(start(folder, "why", store.get("demo").result["commit"][:12]))
    finish(start(folder, "verify"))
    finish(start(folder, "show", "demo"), lines=14)
    branch = store.get("demo").result["branch"]
    print(f"$ git show --shortstat {branch}", flush=True)
    show = ["git", "--no-pager", "show", "--shortstat", "--format=%h %B", branch]
    subprocess.run(show, cwd=folder / "repo", check=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="wakelog-demo-") as name,
        wakelog.open(Path(name, ".wakelog")) as opened,
    ):
        main(Path(name), opened)
