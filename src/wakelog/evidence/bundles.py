"""Bundles: one run and its children in a signed file that can be checked with no store.

A bundle is JSON Lines. docs/verifying.md specifies it.
"""

import base64
import json
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, TextIO

from wakelog.evidence import notes
from wakelog.evidence.seals import Seal
from wakelog.evidence.verify import Verification, check_beginning, check_run
from wakelog.model import chain, parts
from wakelog.model.chain import Entry, Head
from wakelog.model.errors import StorageError, Tampered, UsageError
from wakelog.model.values import MAX_BYTES
from wakelog.storage.appender import Appender
from wakelog.storage.interfaces import Storage
from wakelog.storage.payloads import is_encrypted

_FORMAT = "wakelog-bundle/1"


def _line(**fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":")) + "\n"


def write(storage: Storage, run_id: str, file: TextIO) -> None:
    key, digest = storage.vault.key(), sha256()
    storage.vault.record_key()
    for line in _lines(storage, run_id):
        digest.update(line.encode())
        file.write(line)
    file.write(_line(signed=notes.sign([_FORMAT, digest.hexdigest()], key)))


def _lines(storage: Storage, root_id: str) -> Iterator[str]:
    yield _line(format=_FORMAT)
    run_ids = [root_id]
    for run_id in run_ids:
        check_run(storage, run_id)  # a signature must not vouch for what is already wrong
        yield _line(run=run_id)
        reader, entries = Appender(storage, run_id), storage.journal.entries(run_id)
        written: set[str] = set()
        for entry, event in zip(entries, reader.follow(entries), strict=True):
            yield entry.line().decode() + "\n"
            pending = [(event.payload, entry.inline)] if event.payload else []
            while pending:
                digest, data = pending.pop()
                if digest in written:
                    continue
                written.add(digest)
                data = data or reader.payloads.stored_part(bytes.fromhex(digest)) or b""
                text = reader.payloads.opened(data, digest)
                held = {"encrypted": data[1:]} if is_encrypted(data) else {"text": text}
                yield _line(
                    part=digest, **{k: base64.b64encode(v).decode() for k, v in held.items()}
                )
                pending += [(part.hex(), None) for part in parts.references(text)]
        run_ids += [row.id for row in reversed(storage.journal.rows(parent=run_id))]


class _RunChecker:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.head: Head | Entry = Head()
        self._needed: set[str] = set()
        self._present: set[str] = set()

    def event(self, line: str, fields: dict[str, Any]) -> None:
        body = line.rpartition(',"hash":')[0] + "}"
        entry = Entry(fields["seq"], body.encode(), bytes.fromhex(fields["hash"]), None)
        event = chain.unlink(entry, self.head, self.run_id)
        if entry.seq == 1:
            check_beginning(self.run_id, [event])
        self.head = entry
        self._needed.update([event.payload] if event.payload else [])

    def part(self, fields: dict[str, Any]) -> None:
        self._present.add(fields["part"])
        if "encrypted" not in fields:
            text = base64.b64decode(fields["text"], validate=True)
            if sha256(text).hexdigest() != fields["part"]:
                raise Tampered(f"A payload of run {self.run_id} does not match its digest.")
            self._needed.update(part.hex() for part in parts.references(text))

    def finish(self) -> None:
        if missing := self._needed - self._present:
            raise Tampered(f"Run {self.run_id} lacks the payload {min(missing)[:12]}.")


def verify_bundle(path: Path, seal: Seal | None) -> Verification:
    result = Verification()
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(100).strip() != _line(format=_FORMAT).strip():
                raise UsageError(
                    f"{path} is malformed, or is not a bundle that this wakelog reads."
                )
            _check(iter(lambda: file.readline(2 * MAX_BYTES), ""), result)
        if seal and seal.public_key != result.public_key:
            raise Tampered("The bundle was not signed with the key that signed the seal.")
    except OSError as error:
        raise UsageError(f"Cannot read the bundle {path}: {error.strerror}.") from None
    except (StorageError, Tampered) as error:
        result.problem = str(error).removesuffix(" Restore the store from a backup.")
    return result


def _check(lines: Iterator[str], result: Verification) -> None:
    digest, run = sha256(_line(format=_FORMAT).encode()), _RunChecker("")
    for number, line in enumerate(lines, 2):
        if not (line := line.strip(" \t\n")):
            continue
        try:
            fields = json.loads(line)
            if result.public_key:
                raise Tampered(f"Line {number} of the bundle comes after its signature.")
            if "seq" in fields:
                run.event(line, fields)
                result.events += 1
            elif "part" in fields:
                run.part(fields)
                result.unread_payloads += "encrypted" in fields
            elif "signed" in fields:
                run.finish()
                signed, result.public_key = notes.read(fields["signed"], "The bundle's last line")
                if signed != [_FORMAT, digest.hexdigest()]:
                    raise Tampered("The bundle does not match its signature.")
            else:
                run.finish()
                run, result.runs = _RunChecker(fields["run"]), result.runs + 1
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Tampered(f"Line {number} of the bundle is malformed.") from None
        digest.update(line.encode() + b"\n")
    if result.public_key is None:
        raise Tampered("The bundle is cut off: it has no signature.")
