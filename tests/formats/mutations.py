"""Seeded mutations that know zips, pickles, JSON and protobuf, so that most get past the header."""

import io
import json
import pickle
import pickletools
import zipfile

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65536, 2**31 - 1, 2**32, 2**40, 2**63 - 1, -(2**63), 10**30]
ODD = [None, True, "", "x", "../x", "\0\ud800", "a.b..c", 0.5, 1e308, float("nan"), [], {}, [[]]]


def mutate_bytes(data, rng):
    data = bytearray(data)
    at = rng.randrange(len(data) + 1)
    if rng.random() < 0.3:  # headers and directories lie at the ends
        at = rng.choice([at % 128, max(0, len(data) - at % 256)])
    span = rng.choice([1, 2, 4, 8, 64])
    match rng.randrange(8):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + span]
        case 2:
            data[at:at] = data[rng.randrange(len(data) + 1) :][:span]
        case 3 | 4:
            data[at : at + span] = (rng.choice(NUMBERS) % 256**span).to_bytes(span, "little")
        case _:
            data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def mutate_list(items, rng, novel):
    """Replace, drop or repeat one item, in place."""
    at = rng.randrange(len(items))
    match rng.randrange(6):
        case 0:
            del items[at]
        case 1:
            items.insert(at, rng.choice(items))
        case 2:
            items[at] = rng.choice(items)
        case _:
            items[at] = novel(items[at])


def mutate_pickle(data, rng):
    """Change one step, mostly for another with the same effect on the stack."""
    stream, starts, pushes = io.BytesIO(data), [], []
    try:
        while data[stream.tell() : stream.tell() + 1] == b"\x80":  # a legacy file has five
            for op, _, start in pickletools.genops(stream):
                if not op.stack_before and len(op.stack_after) == 1 and op.name != "MARK":
                    pushes.append(len(starts))
                starts.append(start)
    except ValueError:
        return mutate_bytes(data, rng)
    steps = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]

    def novel(_):
        return pickletools.optimize(pickle.dumps(rng.choice(NUMBERS + ODD), 2))[2:-1]

    if pushes and rng.random() < 0.8:
        steps[rng.choice(pushes)] = rng.choice([novel(None), steps[rng.choice(pushes)]])
    else:
        mutate_list(steps, rng, novel)
    return b"".join(steps)


def mutate_json(data, rng):
    try:
        root = [json.loads(data)]
    except ValueError:
        return mutate_bytes(data, rng)
    places = [(root, 0)]
    for parent, key in places:
        if isinstance(child := parent[key], dict | list):
            places += [
                (child, k) for k in (child if isinstance(child, dict) else range(len(child)))
            ]
    parent, key = rng.choice(places)
    if parent is not root and rng.random() < 0.15:
        del parent[key]
    else:
        alike = [p[k] for p, k in places if type(p[k]) is type(parent[key])]
        parent[key] = json.loads(json.dumps(rng.choice(rng.choice([NUMBERS, ODD, alike]))))
    return json.dumps(root[0]).encode()


def varint(number):
    number %= 1 << 64
    digits = [number >> shift & 127 for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


def protobuf_fields(data):
    """(tag, number or bytes) for each field; empty if this is no message."""
    stream, fields = io.BytesIO(data), []

    def number():
        value = shift = 0
        while (byte := stream.read(1)[0]) > 127:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift

    try:
        while stream.tell() < len(data):
            tag = number()
            size = {0: None, 1: 8, 2: 0, 5: 4}[tag & 7]
            fields.append((tag, number() if size is None else stream.read(size or number())))
    except (LookupError, OverflowError):
        return []
    return fields if protobuf_bytes(fields) == data else []


def protobuf_bytes(fields):
    return b"".join(
        varint(tag)
        + (varint(value) if tag & 7 == 0 else varint(len(value)) * (tag & 7 == 2) + value)
        for tag, value in fields
    )


def mutate_protobuf(data, rng):
    fields = protobuf_fields(data)
    if not fields:
        return mutate_bytes(data, rng)

    def novel(field):
        tag, value = field
        if tag & 7 == 0:
            return tag, rng.choice([*NUMBERS, rng.randrange(25)])
        return tag, mutate_protobuf(value, rng)

    if rng.random() < 0.75:  # towards the large fields, where the graph is
        weights = [len(value) if tag & 7 else 1 for tag, value in fields]
        (at,) = rng.choices(range(len(fields)), [weight + 1 for weight in weights])
        fields[at] = novel(fields[at])
    else:
        mutate_list(fields, rng, novel)
    return protobuf_bytes(fields)


def mutate_zip(data, rng):
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    except Exception:  # an earlier mutation broke it, in any way
        return mutate_bytes(data, rng)
    telling = [name for name in members if name.endswith(("data.pkl", ".json", ".py"))]
    name = rng.choice(telling if telling and rng.random() < 0.85 else [*members, "extra"])
    if rng.random() < 0.03:
        members.pop(name, None)
    else:
        members[name] = mutate(name, members.get(name, b""), rng)
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", rng.choice([0, 0, 0, zipfile.ZIP_DEFLATED])) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, archive.compression)
    return output.getvalue()


def mutate_safetensors(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutate_json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def mutate_code(data, rng):
    words = data.split(b" ")
    mutate_list(words, rng, lambda _: ascii(rng.choice(NUMBERS + ODD)).encode() + b",")
    return b" ".join(words)


def mutate(name, data, rng):
    if rng.random() < 0.15 or name.endswith(".distcp"):
        return mutate_bytes(data, rng)
    if data.startswith(b"PK"):
        return mutate_zip(data, rng)
    by_suffix = {
        "json": mutate_json,
        "safetensors": mutate_safetensors,
        "onnx": mutate_protobuf,
        "py": mutate_code,
    }
    otherwise = mutate_pickle if data.startswith(b"\x80") else mutate_bytes
    return by_suffix.get(name.rpartition(".")[2], otherwise)(data, rng)
