"""Ways to damage a file. Most keep its outer syntax, so that the damage gets past the parser."""

import copy
import json
import re
from contextlib import suppress

import onnx
from google.protobuf.message import DecodeError

NUMBERS = [0, 1, -1, 2, 3, 7, 33, 255, 2**16, 2**24, 2**29, 2**31 - 1, 2**32, 2**40, 2**63 - 1]
TEXTS = ["", " ", "x", "..", "a/b", "\0", "\n", "é", "(", "-1", "9" * 30, "n" * 300]
VALUES = [
    *(None, True, False, 0.5, 1.0, 1e300, float("nan"), float("inf"), 2**64, 10**400, "\ud800"),
    *([], [[]], [None], [1], ["x"], {}, {"x": 1}, {"x": {}}),
]
TOML_VALUES = ["true", "0.5", "nan", "[]", "[[]]", "[1]", '["x"]', "{}", "[{}]", "1979-05-27"]


def of_bytes(data, random):
    at, length = random.randrange(len(data) + 1), random.choice([1, 1, 2, 4, 8, 64])
    head, part, tail = data[:at], data[at : at + length], data[at + length :]
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in part[:1]) + part[1:]
    fills = (b"", part * 2, bytes(length), b"\xff" * length, random.randbytes(length), flipped)
    return random.choice([head, *(head + fill + tail for fill in fills)])


def of_json(data, random):
    try:
        root = [json.loads(data)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return of_bytes(data, random)
    # Each kind of field is as likely as any other, however many of it the file has.
    kind = random.choice(sorted({kind for kind, _, _ in places}))
    _, holder, key = random.choice([place for place in places if place[0] == kind])
    _, other, other_key = random.choice(places)
    old = holder[key]
    alike = [h[k] for _, h, k in places if type(h[k]) is type(old)]
    match random.randrange(8):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[random.choice([*TEXTS, str(other_key)])] = holder.pop(key)
        case 1 | 2:
            holder[key] = copy.deepcopy(random.choice([other[other_key], random.choice(alike)]))
        case 3 | 4 if type(old) is int:
            holder[key] = random.choice([*NUMBERS, old + 1, old - 1, old * 2, old // 2])
        case 3 | 4 if type(old) is str:
            holder[key] = random.choice(TEXTS)
        case _:
            holder[key] = random.choice([*VALUES, 1, -1, 2**40, "x"])
    return json.dumps(root[0]).encode()


def _places(holder, kind=""):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        own = kind if isinstance(key, int) and isinstance(value, dict) else f"{kind}/{key}"
        yield own, holder, key
        if isinstance(value, dict | list):
            yield from _places(value, own)


def of_json_lines(data, random):
    lines = data.split(b"\n")
    at = random.randrange(len(lines))
    return b"\n".join([*lines[:at], of_json(lines[at], random), *lines[at + 1 :]])


def of_toml(data, random):
    found = list(re.finditer(rb'"[^"\n]*"|(?<== ).+|[\w-]+', data))
    if not found:
        return of_bytes(data, random)
    old, other = random.choice(found), random.choice(found)
    new = random.choice([json.dumps(random.choice(TEXTS + NUMBERS)), random.choice(TOML_VALUES)])
    return data[: old.start()] + random.choice([new.encode(), other[0]]) + data[old.end() :]


def of_safetensors(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    header = of_json(data[8:end], random)
    return len(header).to_bytes(8, "little") + header + data[end:]


def of_onnx(data, random):
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return of_bytes(data, random)
    places = {}
    for message, field in _fields(model):
        places.setdefault(field.full_name, []).append((message, field))
    if not places:
        return of_bytes(data, random)
    alike = places[random.choice(sorted(places))]
    (message, field), (other, _) = random.choice(alike), random.choice(alike)
    old, theirs = getattr(message, field.name), getattr(other, field.name)
    single = isinstance(old, int | float | str | bytes)
    with suppress(TypeError, ValueError):  # the field cannot hold that value
        if single and random.randrange(6):
            setattr(message, field.name, _like(old, theirs, random))
        elif single or hasattr(old, "ListFields"):
            message.ClearField(field.name)
        elif field.message_type is None and random.randrange(3):
            at = random.randrange(len(old))
            old[at] = _like(old[at], theirs[0], random)
        elif random.randrange(2):
            del old[random.randrange(len(old))]
        else:
            old.append(theirs[0])
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(child)


def _like(old, other, random):
    if isinstance(old, bytes):
        return random.choice([of_bytes(old, random), other])
    if isinstance(old, str):
        return random.choice([random.choice(TEXTS), other, other])
    return random.choice([random.choice(NUMBERS), random.randrange(-2, 26), old + 1, other])
