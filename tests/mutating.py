"""Seeded damage to JSON trees, to text and to bytes."""

import json
import re

_WORDS = ["", "$", "v", "0", "-1", "1e999999999", "\ud800", "\0", "..", "*", "a:b", "é" * 300]
_NUMBERS = [0, -1, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e308, float("inf"), float("nan")]
_JUNK = [None, True, [], {}, [[]], [None], {"": {}}, *_WORDS, *_NUMBERS]
_TOKEN = re.compile(rb'"[^"\n]*"|<[^<>]*>|\w+|\W')
_BYTES = [b"\0", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"\r", b"\n", b"\\", b'"', b"9" * 5000]


def slots(tree):
    """Each container in the tree with each of its keys."""
    found, pending = [], [tree]
    for node in pending:
        if isinstance(node, dict | list):
            found += [(node, key) for key in (node if isinstance(node, dict) else range(len(node)))]
            pending += node.values() if isinstance(node, dict) else node
    return found


def copied(tree):
    return json.loads(json.dumps(tree))


def mutate_tree(dice, tree, donors=()):
    """A copy with one to three changes. Grafts come from the tree itself and from `donors`."""
    root = [copied(tree)]
    for _ in range(dice.randint(1, 3)):
        places = slots(root)
        holder, key = dice.choice(places)
        match dice.randrange(8):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                other, its_key = dice.choice(places)
                holder[key] = copied(other[its_key])
            case 2 if donors:
                holder[key] = copied(dice.choice(donors))
            case 3:
                for _ in range(dice.choice([1, 1, 1, 150])):
                    holder[key] = dice.choice([[holder[key]], {"v": holder[key]}])
            case 4 if isinstance(holder, list) and holder is not root:
                holder.insert(dice.randrange(len(holder)), copied(holder[key]))
            case 4 if isinstance(holder, dict):
                holder[str(dice.choice(places)[1])] = holder.pop(key)
            case 5 if isinstance(holder[key], str):
                text = mutate_bytes(dice, holder[key].encode(errors="replace"))
                holder[key] = text.decode(errors="surrogateescape")
            case _:
                holder[key] = copied(dice.choice(_JUNK))
    return root[0]


def mutate_bytes(dice, data):
    """One change. A token repeated many times shows up work that grows with its square."""
    spans = [token.span() for token in _TOKEN.finditer(data[:100_000])] or [(0, 0)]
    start, end = dice.choice(spans)
    match dice.randrange(8):
        case 0:
            return data[: dice.randint(start, end)]
        case 1:
            middle = bytes(byte ^ 1 << dice.randrange(8) for byte in data[start : start + 1])
            return data[:start] + middle + data[start + 1 :]
        case 2:
            middle = b""
        case 3:
            middle = data[slice(*dice.choice(spans))]
        case 4:
            middle = data[start:end] * dice.choice([2, 2, 2, 100_000 // max(1, end - start)])
        case 5:
            middle = json.dumps(dice.choice(_JUNK)).encode()
        case _:
            middle = dice.choice(_BYTES) + data[start:end]
    return data[:start] + middle + data[end:]
