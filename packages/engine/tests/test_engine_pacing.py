"""Sizing trees, on simulated machines: the clock advances by what each step is said to cost."""

import random

import numpy as np
import pytest
from engine_drafters import Oracle
from engine_graphs import lookup

from modelkiln.engine import Engine, build
from modelkiln.engine.speculation import guessing
from modelkiln.engine.speculation.drafter import Node


class Machine(Oracle):
    """A plain step takes 1. Its drafter claims 0.9 for each guess, whatever the truth."""

    def __init__(self, row, right, cost=0.0, noise=0.0):
        super().__init__(right=right)
        self.row, self.cost, self.noise = row, cost, noise
        self.now, self.read = 0.0, 0

    def step(self, _start, _end, rows, _seconds):
        self.now += (1 + self.row * (rows - 1)) * (1 + self.random.uniform(-1, 1) * self.noise)

    def tree(self, tokens, _states, budget):
        nodes = []
        while len(nodes) < budget.depth and 0.9 ** len(nodes) >= budget.chance:
            token = tokens[-1] + len(nodes) + 1 + 5 * (self.random.random() > self.right)
            nodes.append(Node(token % 50, len(nodes) - 1, 0.9 ** (len(nodes) + 1)))
        behind, self.read = max(len(tokens) - self.read - 1, 0), len(tokens)
        self.now += self.cost * (len(nodes) + self.row * behind)
        return nodes


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    root = tmp_path_factory.mktemp("counter")
    return build(lookup(np.roll(np.eye(50), 1, axis=1)).save(root / "bundle"), root / "engine")


@pytest.fixture
def speed(counter, monkeypatch):
    """Of each answer's decode, against plain decoding's."""

    def measure(machine, lengths, batch=1, **options):
        monkeypatch.setattr(guessing, "perf_counter", lambda: machine.now)
        with Engine.load(counter, 1, speculation=machine, **options) as engine:
            engine._scheduler.observe = machine.step
            for length in lengths:
                streams = [engine.stream([49] * 30, max_tokens=1 + length) for _ in range(batch)]
                next(streams[0])
                start = machine.now
                found = [[piece.token_ids[0] for piece in stream] for stream in streams]
                assert found[0] == [at % 50 for at in range(1, 1 + length)]
                yield length * (1 + machine.row * (batch - 1)) / (machine.now - start)

    return measure


@pytest.mark.parametrize("cost", [0, 0.1, 0.5])
@pytest.mark.parametrize("row", [0.05, 0.7, 1.0])
@pytest.mark.parametrize("right", [0, 0.3, 0.7])
def test_it_never_hurts(speed, row, right, cost):
    assert min(speed(Machine(row, right, cost), [100, 64, 300, 64])) >= 0.95


@pytest.mark.parametrize(("row", "cost"), [(0.1, 0), (0.1, 0.15), (0.3, 0.04), (1.0, 0)])
def test_nor_when_an_answer_is_short(speed, row, cost):
    for lengths in ([4], [16], range(1, 32, 3)):
        assert min(speed(Machine(row, 0, cost), lengths)) >= 0.95


def test_a_short_first_answer_can_gain(speed):
    assert next(speed(Machine(0.2, 1, 0.04), [32])) > 1.3


def test_a_drafter_too_dear_to_try_stops_reading_prompts(speed):
    machine = Machine(0.7, 1, 0.5)
    answers = speed(machine, [9, 9])
    next(answers)
    assert machine.read
    machine.read = 0
    next(answers)
    assert not machine.read


@pytest.mark.parametrize(("row", "cost"), [(0.5, 0), (1.0, 0), (1.0, 0.08)])
def test_nor_when_each_answer_is_unlike_the_last(speed, row, cost):
    machine, chance = Machine(row, 1, cost), random.Random(1)
    for ratio in speed(machine, [64] * 40):
        assert ratio >= 0.95
        machine.right = chance.choice([0, 0.3, 0.6, 0.8, 1, 1])


def test_a_forced_tree_does_hurt_on_the_same_machine(speed):
    assert max(speed(Machine(0.7, 0.3), [100], tree_size=8)) < 0.3


@pytest.mark.parametrize(
    ("row", "right", "cost", "least"),
    [(0.7, 1, 0, 1.2), (0.3, 0.9, 0, 1.6), (0.05, 0.7, 0, 2.0), (0.1, 0.85, 0.08, 1.7)],
)
def test_it_finds_the_gain_through_noise(speed, row, right, cost, least):
    """The best fixed trees would give 1.4, 1.9, 2.4 and 2.2."""
    assert np.median(list(speed(Machine(row, right, cost, noise=0.15), [200] * 3))) > least


def test_a_batch_has_less_to_gain(speed):
    assert min(speed(Machine(0.7, 0.5), [150] * 2, batch=4)) >= 0.95
    assert min(speed(Machine(0.02, 0.9), [150] * 2, batch=4)) > 1.5


def test_it_follows_a_drafter_that_gets_worse_and_better(speed):
    machine = Machine(0.3, 1)
    answers = speed(machine, [200, 200, 400])
    assert next(answers) > 2
    machine.right = 0
    assert next(answers) >= 0.95
    machine.right = 1
    assert next(answers) > 2


def test_a_stall_does_not_end_speculation(speed):
    machine, stalls = Machine(0.2, 1), random.Random(0)
    step = machine.step

    def stalling(*arguments):
        step(*arguments)
        machine.now += 5 * (stalls.random() < 0.05)

    machine.step = stalling
    assert np.median(list(speed(machine, [300] * 3))) > 2
