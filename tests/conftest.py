import pytest

import wakelog
from rig import Project


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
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
