from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import wakelog
from rig import Project
from wakelog.model import clock


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WAKELOG_KEY_FILE", str(tmp_path_factory.mktemp("config") / "key"))
    monkeypatch.delenv("WAKELOG_STORE", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path):
    with wakelog.open(tmp_path / ".wakelog") as opened:
        yield opened


@pytest.fixture
def project(tmp_path, store):
    made = Project(tmp_path, store)
    yield made
    made.end_processes()


@pytest.fixture
def ran():
    """For steps to append to. A list is mutable, so it does not count as an argument."""
    return []


@pytest.fixture
def later(monkeypatch):
    real = clock.now

    def move(**offset):
        monkeypatch.setattr(clock, "now", lambda: real() + timedelta(**offset))

    return move


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
