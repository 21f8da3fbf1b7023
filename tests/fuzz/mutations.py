"""Ways to damage bytes and documents at random. `draw` is always a `random.Random`."""

import copy
import datetime
import math
from pathlib import Path

import yaml

ODD_BYTES = (
    *(b"\n", b"\r", b"\r\n", b"\n\n", b" ", b"\t", b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf"),
    *(b'"', b"'", b"\\", b"{", b"}", b"[", b"]", b",", b":", b";", b"#", b"-", b".", b"0"),
    *(b"null", b"NaN", b"inf", b"1e999", b"9" * 30, "é\u2028\u0663".encode()),
)
EXTREMES = (0, 1, 3, 1000, 10**9, 2**31, 2**63 - 1, 2**64, 10**400, 5e-324, 1e-9, 1e308, "none")
ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 0.5, -0.5, 1e-320, 2**31, 2**63, 10**400, 1e308),
    *(math.inf, math.nan, "", " ", "none", "0", "-1", "1e999", "9" * 400, "9" * 400 + "h", "50%"),
    *("a", "é\u2028", "\u00b2", "\0", "a\nb", "\ud800", "{port}", "{", "$(", "~nobody", "a" * 300),
    *("http://", "http://[", "http://127.0.0.1:99999", b"\xff", datetime.date(2024, 3, 1), {1}),
    *([], [None], [[]], ["a", "a"], [1], [{}], {}, {"a": None}, {1: 1}, {None: {}}, {"name": []}),
)


def seed(name):
    """Return the bytes of an undamaged sample in seeds/."""
    return (Path(__file__).with_name("seeds") / name).read_bytes()


def documents(name):
    """Return the YAML documents of an undamaged sample."""
    return list(yaml.safe_load_all(seed(name)))


def garbled(data, draw, odd=ODD_BYTES):
    """Return the bytes with a few spans deleted, or replaced by odd, random or copied bytes."""
    for _ in range(draw.choice([1, 1, 2, 4])):
        start = draw.randint(0, len(data))
        end = start + draw.choice([0, 0, 1, 1, 5, 40, 200])
        source = draw.randint(0, len(data))
        new = draw.choice([b"", draw.randbytes(1), data[source : source + 40], *[None] * 3])
        data = data[:start] + (draw.choice(odd) if new is None else new) + data[end:]
    return data


def mutated(document, draw, odd=ODD_VALUES):
    """Return a copy with a few values replaced, dropped, repeated or put under another key."""
    document = copy.deepcopy(document)
    for _ in range(draw.choice([1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (parent, key), (other, other_key) = draw.choice(places), draw.choice(places)
        moved = copy.deepcopy(other[other_key])
        match draw.choice(["replace", "stretch"] * 3 + ["drop", "move", "add"]):
            case "stretch" if amounts := [(p, k) for p, k in places if str(p[k])[:1].isdigit()]:
                parent, key = draw.choice(amounts)
                parent[key] = draw.choice(EXTREMES)
            case "replace":
                parent[key] = copy.deepcopy(draw.choice(odd))
            case "drop":
                del parent[key]
            case "move":
                parent[key] = moved
            case "add" if isinstance(parent, list):
                parent.append(copy.deepcopy(parent[key]))
            case "add":
                parent[other_key] = moved
    return document


def pieces(data, draw):
    """Cut the bytes at random places, as a network might."""
    cuts = sorted(draw.randint(0, len(data)) for _ in range(draw.choice([0, 1, 3, 20])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def _places(node):
    """Yield the container and key of every value in a document."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])
