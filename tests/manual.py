"""Follows a page of the manual as a reader would, taking the examples from its Markdown.

| Fence   | Meaning                                                                      |
|---------|------------------------------------------------------------------------------|
| python  | Code to run. A first line such as `# flow.py` names the file to save it as   |
| sh      | Commands, each of which must exit with 0 unless the test says otherwise      |
| console | Commands after `$ `, each with its output. `…` stands for any text or lines  |
| diff    | An edit of the file that its first line names                                |
"""

import ast
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import wakelog
from rig import ROOT, empty_module
from wakelog import cli

PAGES = {path.stem: path for path in sorted(ROOT.glob("docs/*.md"))}
PAGES |= {"README": ROOT / "README.md", "contents": ROOT / "docs/README.md"}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
REQUEST_ID = re.compile(r"\b[0-9a-f]{12}\b")


class Example(NamedTuple):
    """A block of code, or one command."""

    language: str
    text: str
    output: str | None = None


def examples_of(page):
    found = []
    for _, language, body in FENCE.findall(PAGES[page].read_text("utf-8")):
        text = textwrap.dedent(body)
        if language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            found += [Example("sh", line) for line in lines if shlex.split(line, comments=True)]
        elif language == "console":
            for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                found.append(Example("sh", *entry.split("\n", 1)))
        elif language in ("python", "diff"):
            found.append(Example(language, text))
        else:
            assert language in ("", "text", "json", "toml", "mermaid"), f"{page}: ```{language}"
    return found


def prose_of(page):
    return FENCE.sub("", PAGES[page].read_text("utf-8"))


def only_parse(example):
    """Check an example as far as that can be done without running it."""
    if example.language == "python":
        compile(example.text, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return
    subprocess.run(["/bin/sh", "-n", "-c", example.text], check=True)
    match shlex.split(example.text, comments=True):
        case ["wakelog", *words]:
            command, _, _ = cli.app.parse_args(words, exit_on_error=False, print_error=False)
            assert command.__module__.startswith("wakelog."), example.text
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8")
        case ["pip", "install", what] if "[" in what:
            project = (ROOT / "pyproject.toml").read_text("utf-8")
            assert all(f"\n{it} = [" in project for it in what[:-1].split("[")[1].split(","))
        case ["python", script, *_] if script.endswith(".py"):
            assert (ROOT / script).is_file()


def is_shown(shown, printed):
    lines = (
        r"(?:.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
        for line in REQUEST_ID.sub("ID", shown).splitlines()
    )
    return re.fullmatch("".join(lines), REQUEST_ID.sub("ID", printed))


class Reader:
    """`left` has the examples not yet tried. Each method takes the first that has the words."""

    def __init__(self, page, left, store, monkeypatch, capfd):
        self.page, self.left, self.store = page, left, store
        self._monkeypatch, self._capfd = monkeypatch, capfd

    def take(self, language, words=""):
        for example in self.left:
            if example.language == language and words in example.text:
                self.left.remove(example)
                return example
        pytest.fail(f"{self.page} has no {language} example left with {words!r}")

    def save(self, name):
        Path(name).write_text(self.take("python", f"# {name}\n").text, "utf-8")

    def edit(self):
        name, *lines = self.take("diff").text.splitlines(keepends=True)
        file = Path(name.removeprefix("---").strip())
        old, new = ("".join(it[1:] for it in lines if it[0] != sign) for sign in "+-")
        assert file.read_text("utf-8").count(old) == 1
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")

    def python(self, words="", **names):
        """Run a block as a module that already has these names, and give the module."""
        return self._load(self.take("python", words).text, names)

    def workflow(self, words, gives="None", **names):
        """Make a fragment the body of a workflow, which then returns the expression `gives`."""
        body = textwrap.indent(f"{self.take('python', words).text}return {gives}\n", "    ")
        head = "@wakelog.workflow\nasync def"
        if "await " not in body:
            head = "import wakelog.sync as wakelog\n@wakelog.workflow\ndef"
        return self._load(f"{head} fragment():\n{body}", names).fragment

    def _load(self, source, names):
        file = Path(f"example_{len(self.left)}.py").absolute()
        file.write_text(source, "utf-8")
        module = empty_module(file.stem, file)
        vars(module).update(names, wakelog=wakelog, __file__=str(file))
        self._monkeypatch.setitem(sys.modules, file.stem, module)
        exec(compile(source, file, "exec"), vars(module))
        return module

    def sh(self, words, status=0):
        """Run a command, compare what it prints with what the page shows, and give that."""
        example = self.take("sh", words)
        printed = self.type(REQUEST_ID.sub(lambda _: self._newest_request(), example.text), status)
        assert example.output is None or is_shown(example.output, printed), printed
        return printed

    def type(self, line, status=0):
        line = line.replace("/mnt/", f"{Path.cwd()}/mnt/").replace(" ~/", f" {Path.home()}/")
        words = shlex.split(line, comments=True)
        self._capfd.readouterr()
        if words[0] == "wakelog" and ">" not in words and "$(" not in line:
            ended = self._in_this_process(words)
        else:
            ended = subprocess.call(["/bin/sh", "-c", f"exec 2>&1 /usr/bin/env {line}"])
        printed = self._capfd.readouterr().out
        assert ended == status, printed
        return printed

    def _newest_request(self):
        return max(self.store.approvals.pending(), key=lambda it: it.requested_at).id

    def _in_this_process(self, words):
        with self._monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", words)
            patch.setattr(sys, "path", sys.path.copy())
            patch.setattr(sys, "stderr", sys.stdout)  # in order, as on a terminal
            forget_modules_here()
            cli.main()
        return ended.value.code or 0


def forget_modules_here():
    """A new process would load the reader's files afresh."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and file.startswith(f"{Path.cwd()}{os.sep}"):
            del sys.modules[name]
