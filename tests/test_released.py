"""The stores of 0.1.0, which every later release must open, verify and resume."""

import shutil
import sys
from pathlib import Path

import apsw
import pytest

import wakelog
from rig import empty_module, tree
from wakelog.storage.sqlite import database
from wakelog.testing import Diverged, replay

RELEASES = [Path(__file__).parent / "released/0.1.0"]
MIGRATIONS = sorted(database.MIGRATIONS.glob("*.sql"))
TOKEN = "made-up-token-for-the-store"
STATUSES = {
    "finished": "succeeded",
    "encrypted": "waiting",
    "approved": "waiting",
    "in_doubt": "blocked",
    "failed": "failed",
    "pruned": "succeeded",
    "cancelled": "cancelled",
    "queued": "queued",
}

pytestmark = pytest.mark.own_store


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    copy = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.setenv("WAKELOG_KEY_FILE", str(copy / "key"))
    return copy


@pytest.fixture
def flow(release, monkeypatch):
    module = empty_module("flow", file := release / "flow.py")
    monkeypatch.setitem(sys.modules, "flow", module)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


@pytest.fixture(params=["embedded", "restored", "postgres"])
def old(request, release):
    location = release / "store"
    if request.param != "embedded":
        location = (
            "new" if request.param == "restored" else request.getfixturevalue("new_postgres")()
        )
        assert not wakelog.restore(release / "backups", location, moved=True).key_problem
    with wakelog.open(location, create=False) as store:
        yield store


def resume(store, run_id):
    """Any difference blocks, so the digests of code and arguments must be as they were."""
    return store.resume(run_id, on_edit="block")


def test_it_verifies_and_reads_as_it_was_written(old, release, flow):
    found = old.verify(seal=release / "seal.txt")
    assert (found.problem, found.runs, found.files, found.pruned_runs) == (None, 9, 3, 1)
    assert {run.id: run.status for run in old.runs() if not run.parent} == STATUSES
    assert all(old.describe(run_id)["status"] == STATUSES[run_id] for run_id in STATUSES)
    assert repr(old.get("finished").result["values"]) == repr(flow.assortment())
    with pytest.raises(flow.Declined, match="402"):
        _ = old.get("failed").result
    with pytest.raises(wakelog.Pruned):
        _ = old.get("pruned").result
    assert old.describe("failed")["retention"]["hold"]
    assert old.people.all() == {"grace": ("lead",)}
    assert old.published("sizes")[0].value["plain"] == 6
    assert old.tracking.get("elsewhere", "job-1").status == "succeeded"
    assert [b"".join(it.chunks()) for it in old.evidence("encrypted")] == [
        b"\xff\x00" + TOKEN.encode()
    ]
    claims = wakelog.check_audit(release / "audit.json", store=old).claims
    assert {claim.verdict for claim in claims} == {"holds"}


def test_its_runs_resume_and_repeat_no_step(old, release, flow):
    recorded = old.get("finished").result
    replayed = resume(old, "finished")
    assert replayed.result == recorded and replayed.reused > 10
    old.signal("encrypted", "go", 1)
    assert resume(old, "encrypted").result == [f"Bearer {TOKEN}", 1]
    assert resume(old, "in_doubt").status == "blocked"
    assert flow.ran == []

    [first_key] = (it["text"] for it in old.events("in_doubt") if "text" in it)
    old.resolve("in_doubt", action="retry")
    assert resume(old, "in_doubt").result == first_key
    [request] = old.approvals.pending()
    assert request.payload == flow.Note("n", flow.Point(5, 0.5))
    old.approvals.approve(request.id, by="grace")
    assert resume(old, "approved").result == 5
    assert resume(old, "failed").reused == 1
    assert resume(old, "queued").result == 1
    # The first "measure" is the probe, which looks again after a wait.
    assert flow.ran == ["send", "measure", "send", "measure", "decline", "measure"]
    assert old.verify(seal=release / "seal.txt").problem is None


def test_its_runs_can_be_paused_edited_and_restarted(old, release, flow, later):
    [request] = old.approvals.pending()
    old.pause("approved")
    assert [it.run_id for it in old.bulk("unpause", status="waiting")] == ["approved"]
    old.approvals.approve(request.id, by="grace", value=flow.Note("other", flow.Point(1, 1)))
    assert old.describe("approved")["approvals"][0]["edited"]["value"]["text"] == "other"

    @wakelog.workflow
    async def again(word=None):
        wakelog.stream("said").write(word)
        wakelog.set_state("word", word)
        await (wakelog.receive("never") if word else wakelog.restart("new"))

    assert old.resume("queued", again).restarts == 1 and old.state("queued") == {"word": "new"}
    assert [it.value for it in old.stream("queued", "said")] == [None, "new"]
    assert old.verify(seal=release / "seal.txt").problem is None


def test_its_bundle_verifies_and_its_secret_is_not_in_the_clear(release):
    found = wakelog.verify_bundle(release / "bundle.jsonl", seal=release / "seal.txt")
    assert (found.problem, found.runs, found.files) == (None, 2, 2)
    assert not any(TOKEN.encode() in data for data in tree(release / "store").values())


def test_nothing_in_it_ever_falls_due(release, flow, later):
    later(days=90 * 365)
    with wakelog.open(release / "store") as store:
        pruning = store.prune()
        assert not (pruning.runs or pruning.files or pruning.tracked)
        assert len(store.approvals.pending()) == 1


def schema_of(folder):
    connection = apsw.Connection(f"{folder}/wakelog.db")
    try:
        listed = "SELECT type, name, sql FROM sqlite_schema ORDER BY name"
        return connection.pragma("user_version"), list(connection.execute(listed))
    finally:
        connection.close()


@wakelog.workflow
async def draw():
    return await wakelog.uuid()


@pytest.mark.parametrize("number", range(1, len(MIGRATIONS)))
def test_a_store_at_an_earlier_migration_gets_the_schema_of_a_fresh_one(number, monkeypatch):
    Path("scripts").mkdir()
    for script in MIGRATIONS[:number]:
        shutil.copy(script, "scripts")
    Path("old").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", Path("scripts"))
        database.create(Path("old/wakelog.db"))
    assert schema_of("old")[0] == number
    for folder in ("old", "fresh"):
        with wakelog.open(folder) as store:
            assert store.run(draw).status == "succeeded" and store.verify().ok
    assert schema_of("old") == schema_of("fresh")


def test_a_released_store_gets_the_schema_of_a_fresh_one(release):
    """Which fails if a released migration is edited, and not followed by a new one."""
    for folder in (release / "store", "fresh"):
        wakelog.open(folder).close()
    assert schema_of(release / "store") == schema_of("fresh")


def test_its_bundle_is_a_regression_test(release, flow):
    replay(release / "bundle.jsonl")
    edited = wakelog.workflow(name=flow.finished.name)(_nothing)
    with pytest.raises(Diverged):
        replay(release / "bundle.jsonl", edited)


async def _nothing(): ...
