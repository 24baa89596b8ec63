"""Random plans that are valid, each with an adapter and a step, and ways to damage them.

Every array is as short as it may be, so that what is read last lies against a guard page.
"""

import numpy as np
from kernel_groups import Grouped
from kernel_plans import CACHES, PAGE, Batch, Plan, make_samplers, split
from kernel_reference import Matrix, normal, padded, rotary_tables

from modelkiln.engine.lora.fitting import Update
from modelkiln.engine.lora.layout import pack_adapter
from modelkiln.engine.plan import BLOCK_SIZES, Blocks
from modelkiln.engine.runners import abi

TENSOR = [("offset", "i8")] + [(name, "i4") for name in ("type", "rows", "columns", "blocks")]
VIEW = [(name, "i4") for name in ("buffer", "offset", "width")]
OP = np.dtype(
    [(name, TENSOR) for name in ("weight", "bias", "norm", "shift")]
    + [(name, VIEW) for name in ("out", "a", "b", "c")]
    + [(name, "i4") for name in ("kind", "flags", "activation", "head_size", "window")]
    + [("axis_ends", "i4", 2), ("epsilon", "f4"), ("scale", "f4"), ("cap", "f4")]
)
LORA = np.dtype(
    [(name, "i8") for name in ("down", "up", "starts", "gains")]
    + [("type", "i4"), ("rank", "i4"), ("depth", "i4"), ("scale", "f4")]
)
SETTINGS = np.dtype([("logits", VIEW), ("max_rows", "i4"), ("pages", "i4"), ("cache_type", "i4")])

WIDTHS = (1, 2, 7, 15, 16, 17, 31, 32, 33, 48, 64, 65, 96)
TOKENS, POSITIONS, PAGES = 32, 96, 3
FLOATS = (0, -1, 1e-45, 1e-30, 1, 1e30, 3e38, -3e38, np.inf, -np.inf, np.nan)


class Maker:
    """Each method but `plan` adds an operation on `x`, and returns what the next may read."""

    def __init__(self, rng):
        self.rng, self.made = rng, Plan()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def plan(self):
        width = self.pick(*WIDTHS)
        x = self.made.add("embed", width, weight=self.matrix(TOKENS, width))
        kinds = [self.linear] * 3 + [self.norm, self.rotary, self.position, self.rowwise]
        for _ in range(self.pick(1, 2, 4)):
            selected = any(op.kind == "select" for op in self.made.ops)
            x = self.pick(*kinds, self.drafting, *[self.attention] * (0 if selected else 2))(x)
        return self.made

    def matrix(self, rows, columns):
        storage = self.pick("fp32", "fp16", "bf16", "q8", "q4", "q4")
        if storage[0] != "q" or self.pick(True, False):
            return self.made.matrix(Matrix.random(self.rng, storage, rows, columns))
        blocks = Blocks(self.pick(*BLOCK_SIZES), self.pick("fp16", "fp32"), True)
        blocks = blocks._replace(zero_points=blocks.size == 32 or self.pick(True, False))
        return Grouped.random(self.rng, storage, blocks, rows, columns).stored_in(self.made)

    def gains(self, size):
        names = self.pick(["norm"], ["norm", "shift"])
        return {name: self.made.floats(normal(self.rng, size)) for name in names} | {"epsilon": 1}

    def head_size(self, x):
        return self.pick(*(size for size in range(1, min(x.width, 256) + 1) if x.width % size == 0))

    def linear(self, x):
        width, gated = self.pick(x.width, *WIDTHS), self.pick(True, False)
        rows = 2 * (width + -width % 16) if gated else width
        weight = self.matrix(rows, x.width)
        fields = self.gains(x.width) if self.pick(True, False) else {}
        if self.pick(True, False):
            fields["bias"] = self.made.floats(padded(normal(self.rng, rows), 32))
        fields["int8_input"] = weight.storage[0] == "q" and self.pick(True, True, False)
        fields |= {"b": x if width == x.width else None, "cap": self.pick(0, 3)}
        return self.made.add("linear", width, a=x, weight=weight, gated=gated, **fields)

    def norm(self, x):
        gains = self.gains(self.head_size(x))
        return self.made.add("norm", x.width, a=x, b=self.pick(x, None), **gains)

    def rotary(self, x):
        x = self.made.add("concat", 2 * x.width, a=x, b=x)
        size = max(2, self.head_size(x))
        pairs = self.pick(1, size // 2)
        cosines, sines = map(self.made.floats, rotary_tables(POSITIONS, pairs))
        fields = {"head_size": size, "axis_ends": self.pick((0, 1), (pairs, pairs))}
        fields["interleaved"] = self.pick(True, False)
        return self.made.add("rotary", x.width, a=x, weight=cosines, bias=sines, **fields)

    def attention(self, x):
        size = self.head_size(x)
        keys = self.pick(x, split(x, x.width - size, size)[1])
        fields = {"head_size": size, "window": self.pick(0, 1, 33), "cap": self.pick(0, 3)}
        return self.made.add("attention", x.width, a=x, b=keys, c=keys, **fields)

    def position(self, x):
        table = self.matrix(POSITIONS, x.width)
        return self.made.add(
            "add", x.width, a=x, b=self.made.add("position", x.width, weight=table)
        )

    def rowwise(self, x):
        x = self.made.add("map", x.width, a=x, activation=self.pick("silu", "gelu_erf"))
        return self.made.add("multiply", x.width, a=x, b=self.made.add("sigmoid", x.width, a=x))

    def drafting(self, x):
        self.made.add("tap", a=x)
        self.made.add("select")
        x = self.made.add("concat", x.width + 5, a=x, b=self.made.inputs(5)[0])
        return self.made.add("top_k", 2 * self.pick(1, min(x.width, 64)), a=x)


def valid_case(rng):
    """The arrays that a runner is handed, by name."""
    maker = Maker(rng)
    plan = maker.plan()
    logits, tapped = plan.ops[-1].out, sum(op.a.width for op in plan.ops if op.kind == "tap")
    brought = {"hidden": 0} if tapped else {}
    count = maker.pick(1, 2, 5, 19)
    wants = rng.integers(4 if tapped else 2, size=count)
    batch = Batch().run([1, 0, 2], range(POSITIONS - count, POSITIONS), wants=wants, **brought)
    batch.rows["token"] = TOKENS - 1 - np.arange(count)
    batch.rows["adapter"] = rng.choice([0, 0, abi.NONE], count)
    path = PAGES * PAGE - 1 - rng.permutation(maker.pick(1, 3, 64))
    batch.tree([0, 1], maker.pick(0, 31, 32), [path], embedding=0, sampler=0, **brought)
    sampling = {"top_k": maker.pick(0, 1, 5), "top_p": maker.pick(1, 0.5), "min_p": 0.1}

    def room(want, width):
        return np.zeros(np.count_nonzero(batch.rows["wants"] & want) * width, np.float32)

    settings = (logits, count + 1, PAGES, abi.TYPES[maker.pick(*CACHES)])
    return {
        "ops": np.frombuffer(b"".join(map(abi.pack_op, plan.ops)), OP),
        "widths": np.array(plan.widths, np.int32),
        "settings": np.array([settings], SETTINGS),
        "weights": np.frombuffer(plan.weights, np.uint8),
        "adapter": np.frombuffer(_adapter(maker, plan), np.uint8),
        "rows": batch.rows,
        "indices": np.array([*batch.indices, logits.width - 1, 2], np.int32),
        "samplers": make_samplers(1, seen=len(batch.indices), seen_count=1, **sampling),
        "embeddings": np.ones(plan.ops[0].out.width, np.float32),
        "hidden_in": np.ones(5, np.float32),
        "logits": room(abi.WANT_LOGITS, logits.width),
        "hidden_out": room(abi.WANT_HIDDEN, tapped),
        "pairs": np.array([0, PAGES * PAGE - 1], np.int32),
        "first_page": np.array([PAGES], np.int32),
    }


def _adapter(maker, plan):
    updates = []
    for index, op in enumerate(plan.ops):
        if op.kind != "linear":
            continue
        for rows in filter(len, np.array_split(np.arange(op.weight.rows), maker.pick(1, 2))):
            rank, gains = maker.pick(1, 4, 9), maker.pick(None, np.full(len(rows), 0.5, "f4"))
            shapes = (rank, op.a.width), (len(rows), rank)
            down, up = (normal(maker.rng, *shape).astype("f4") / 8 for shape in shapes)
            updates.append(Update(index, str(rows[0]), rows, down, up, gains))
    return pack_adapter(plan.ops, updates)


def run_case(runner, case, threads):
    logits, *settings = case["settings"].tolist()[0]
    session = runner.session(
        case["ops"].tobytes(), case["widths"], case["weights"], logits, *settings, threads
    )
    session.add_adapter(case["adapter"])
    named = ("rows", "indices", "samplers", "embeddings", "hidden_in", "logits", "hidden_out")
    session.step(**{name: case[name] for name in named})
    session.copy_slots(case["pairs"])
    session.release_pages(case["first_page"][0])


def damaged(rng, case):
    """A copy with a field or two changed, and a description of that."""
    case = {name: array.copy() for name, array in case.items()}
    return case, [_damage(rng, case) for _ in range(rng.choice([1, 1, 2]))]


def _damage(rng, case):
    way = rng.random()
    if way < 0.08:
        name = rng.choice(sorted(case.keys() - {"settings", "first_page"}))
        case[name] = case[name][:-1]
        return f"{name} is one short"
    if way < 0.12:
        name = rng.choice(["weights", "embeddings", "hidden_in"])
        case[name].view(np.uint8)[:] = rng.integers(256, size=case[name].nbytes)
        return f"{name} is noise"
    shares = {"ops": 8, "adapter": 3, "rows": 4, "samplers": 2, "indices": 1, "widths": 1}
    shares |= {"settings": 1, "pairs": 0.3, "first_page": 0.2}
    name = rng.choice(list(shares), p=np.array(list(shares.values())) / sum(shares.values()))
    fields = _adapter_fields(case) if name == "adapter" else _fields(name, case[name])
    places = [(path, values, at) for path, values in fields for at in np.ndindex(values.shape)]
    # Most of an operation's fields are unused, and changing one of those shows little.
    used = [(path, values, at) for path, values, at in places if values[at] > 0]
    places = used if used and rng.random() < 0.8 else places
    if not places:
        return "nothing"
    path, values, at = places[rng.integers(len(places))]
    old = values[at].item()
    values[at] = rng.choice(FLOATS) if values.dtype.kind == "f" else _near(rng, old, values)
    return f"{path}{list(at)} from {old} to {values[at]}"


def _near(rng, old, values):
    limits, other = np.iinfo(values.dtype), rng.choice(values.ravel()).item()
    close = [old - 1, old + 1, old + 1, old // 2, 2 * old, old + 4, old + 32, old + 64, other]
    far = [0, 1, -1, -2, 1 << 24, old ^ 1 << int(rng.integers(31)), limits.min, limits.max]
    return min(max([*close, *far][rng.integers(len(close) + len(far))], limits.min), limits.max)


def _fields(path, array):
    if not array.dtype.names:
        return [(path, array)]
    return [one for name in array.dtype.names for one in _fields(f"{path}.{name}", array[name])]


def _adapter_fields(case):
    data = case["adapter"]
    records = np.frombuffer(data, LORA, min(len(case["ops"]), len(data) // LORA.itemsize))
    starts = [int(at) for at in records["starts"] if 0 < at <= len(data) - 8]
    strips = [(f"the starts at {at}", data[at : at + 8].view(np.int32)) for at in starts]
    return [*_fields("adapter", records), *strips]
