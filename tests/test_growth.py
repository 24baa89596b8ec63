"""Work that once outgrew its job. It is counted in lines of Python, which load does not change."""

import random
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from benchmarks.growth.cases import CASES, Inputs
from benchmarks.growth.measuring import count_lines

from modelkiln.engine import Engine
from modelkiln.quantize.editing import Editor


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("growth"))


@pytest.mark.parametrize(
    ("job", "size", "function"),
    [
        ("quantize q4", 1, "_GraphIO.__getitem__"),  # the graph's outputs
        ("build from standard operators", 1, "_needed"),
        ("graph slim", 4, "Variable.__eq__"),
        ("long prompt", 1024, "Pages."),
        ("prefix cache", 16, "Pages."),
    ],
)
def test_each_further_part_of_a_job_adds_the_same_work(inputs, job, size, function):
    jobs = (CASES[job].prepare(inputs, size * parts) for parts in (1, 2, 3))
    one, two, three = (count_lines(work, function).total() for work in jobs)
    assert 0 < three - two < 1.02 * (two - one)


def test_a_name_that_many_tensors_want_costs_the_last_what_it_cost_the_third():
    editor = Editor(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10))
    store = partial(editor.store, "scale", np.zeros(1))
    costs = [count_lines(store, "Editor.").total() for _ in range(20)]
    assert costs[-1] == costs[2] > 0
    assert list(editor.model.graph.initializers)[-2:] == ["scale_19", "scale_20"]


def test_pages_that_an_interrupt_loses_are_found_again(inputs):
    """Only then are all of the cache's pages looked at."""
    prompts = [random.Random(seed).choices(range(26), k=70) for seed in range(3)]
    with Engine.load(inputs.long_engine(), threads=1) as engine:
        pages = engine._scheduler._pages
        first = engine.generate(prompts[0], max_tokens=2)
        for _ in range(5):
            pages._take()
        engine.generate(prompts[1], max_tokens=2)
        engine.generate(prompts[2], max_tokens=2)
        assert len(pages._idle) == 6 and len(pages._idle) + len(pages._freed) == pages.end
        again = engine.generate(prompts[0], max_tokens=2)
        assert (again, again.cached_tokens) == (first, 64)
