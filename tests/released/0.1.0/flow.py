"""The workflows of the store beside this file. Their code is on record, so never edit them."""

import collections
import dataclasses
import datetime as dt
import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from uuid import UUID

import pydantic

import wakelog

ran = []


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Note:
    text: str
    at: Point


class Invoice(pydantic.BaseModel):
    total: Decimal
    paid: bool = False


class Declined(Exception):
    pass


def assortment():
    zone = dt.timezone(dt.timedelta(hours=2))
    return {
        "plain": [None, True, 1, 1.0, "é", {"$": "not a tag"}],
        "large": [2**80, float("inf"), "\ud800", b"\x00\xff", bytearray(b"a"), 1j, range(3)],
        "exact": (Decimal("1.10"), Fraction(1, 3), UUID(int=7), Path("a"), PurePosixPath("/b")),
        "times": [dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, tzinfo=zone), dt.timedelta(1, 2)],
        "groups": [{1, 2}, frozenset("a"), {(1, 2): 3}, collections.deque([1], 5)],
        "maps": [collections.Counter("aab"), collections.OrderedDict(b=1, a=2)],
        "classes": [Colour.RED, Note("n", Point(1, 2.5)), Invoice(total=Decimal(3))],
    }


@wakelog.step
def gather():
    ran.append("gather")
    return assortment()


@wakelog.step
async def measure(value):
    ran.append("measure")
    wakelog.spend(usd=0.25, tokens=100)
    return len(value)


@wakelog.step
def transcribe(lines):
    ran.append("transcribe")
    return [f"line {number} of a transcript that is stored in parts" for number in range(lines)]


@wakelog.step(retries=1, backoff=0)
def check():
    ran.append("check")
    verdict = "<failure>too slow</failure>" if wakelog.current().attempt == 1 else ""
    report = f'<testsuite><testcase name="speed">{verdict}</testcase></testsuite>'
    wakelog.attach(report.encode(), name="junit.xml", kind="report")
    if verdict:
        raise TimeoutError("too slow")


@wakelog.step
def decline():
    ran.append("decline")
    raise Declined("no funds", 402)


@wakelog.step
def sign_in(secret):
    ran.append("sign_in")
    wakelog.attach(b"\xff\x00" + secret.reveal().encode(), name="session.bin")
    return f"Bearer {secret.reveal()}"


@wakelog.step(once=True)
def send(text):
    ran.append("send")
    if text == "invoice" and wakelog.current().attempt == 1:
        wakelog.emit(wakelog.current().idempotency_key)
        raise ConnectionError("the line went dead")
    return wakelog.current().idempotency_key


@wakelog.workflow
async def part(words):
    return await measure(words)


@wakelog.workflow(goal="Use every kind of call")
async def finished():
    values = await gather()
    sizes = await wakelog.parallel({name: measure(values[name]) for name in values})
    lines = await wakelog.pipeline([200, 210], transcribe, measure)
    await check()
    try:
        await decline()
    except Declined as error:
        declined = error.args
    await wakelog.sleep(0)
    await wakelog.publish("sizes", sizes)
    return {
        "values": values,
        "lines": lines,
        "declined": declined,
        "latest": await wakelog.latest("sizes"),
        "child": await wakelog.child(part, {"words": ["a", "b"]}),
        "race": await wakelog.race(measure("abc"), wakelog.receive("never")),
        "draws": [await wakelog.now(), await wakelog.random(), await wakelog.uuid()],
        "patched": await wakelog.patched("first"),
    }


@wakelog.workflow
async def encrypted():
    return [await sign_in(wakelog.Secret("MADE_UP_TOKEN")), await wakelog.receive("go")]


@wakelog.workflow(goal="Announce the release")
async def approved():
    async with wakelog.unchanged(measure, "main"):
        size = await measure("notes")
        async with wakelog.approval("announce", payload=Note("n", Point(size, 0.5)), role="lead"):
            await send("announcement")
    return size


@wakelog.workflow
async def in_doubt():
    await measure("invoice")
    return await send("invoice")


@wakelog.workflow
async def failed():
    await measure("a value large enough for a blob " * 40_000)
    await decline()


@wakelog.workflow(retention={"success": 0})
async def pruned():
    return await measure("payload")


@wakelog.workflow(retention=dict.fromkeys(("trace", "report", "success", "audit"), 0))
async def erased():
    return await measure("journal")
