"""The Python module that loads runners and hands them memory."""

import gc
import mmap
import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
from kernel_plans import ROW, SAMPLER, Loaded, Plan, every_runner, make_rows
from kernel_reference import Matrix, normal

from modelkiln.contract.errors import RunnerError
from modelkiln.engine import Engine, _native
from modelkiln.engine import plan as plans
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.choice import load_runner, suited_runner

INDICES = np.zeros(1, np.int32)


def identity_plan(width=64):
    plan = Plan()
    weight = plan.matrix(Matrix.of_floats("fp32", np.eye(width)))
    plan.add("linear", width, a=plan.inputs(width)[0], weight=weight)
    return plan


def test_records_have_the_sizes_that_the_header_gives_them():
    assert (abi.OP.size, abi.ROW.size, abi.SAMPLER.size) == _native.RECORD_SIZES
    assert (abi.OP.size, ROW.itemsize, SAMPLER.itemsize) == _native.RECORD_SIZES


@pytest.mark.parametrize(
    ("library", "message"),
    [("absent.so", "No such file"), (__file__, "ELF"), (_native.__file__, "modelkiln_runner")],
    ids=["absent", "text", "another library"],
)
def test_what_is_not_a_runner_does_not_load(library, message):
    with pytest.raises(_native.Failure, match=message):
        _native.Runner(os.fsencode(library))


def test_an_older_runner_serves_only_the_plans_that_it_knows(llama_folder, monkeypatch):
    runner, plan = load_runner("cpu"), plans.Plan.read(llama_folder / plans.PLAN)
    first, *rest = plan.ops
    blocked = replace(first, weight=first.weight._replace(blocks=plans.Blocks(64)))
    newer = {
        "adapters": replace(plan, limits=replace(plan.limits, max_lora_rank=8)),
        "this engine's blocks": replace(plan, ops=(blocked, *rest)),
        "this engine's operations": replace(plan, ops=(*plan.ops, plans.Op("concat"))),
    }
    assert runner.version == abi.VERSION
    assert all(suited_runner(runner, one) is runner for one in newer.values())

    monkeypatch.setattr(abi, "RUNS_EVERYTHING", abi.VERSION + 1)

    for reason, one in newer.items():
        with pytest.raises(RunnerError, match=f"The runner cpu .* is needed for {reason}"):
            suited_runner(runner, one)
    Engine.load(llama_folder, 1, "cpu").close()
    with pytest.raises(RunnerError, match="is needed for speculation"):
        Engine.load(llama_folder, 1, "cpu", speculation="lookup")


def test_weights_must_be_aligned_and_stay_in_place():
    plan = identity_plan()
    memory, ops = mmap.mmap(-1, len(plan.weights) + 4), b"".join(map(abi.pack_op, plan.ops))

    def create(weights):
        return _native.Session(
            load_runner("cpu"), ops, plan.widths, weights, (1, 0, 64), 1, 1, 0, 1
        )

    with pytest.raises(_native.Failure, match="not aligned"):
        create(memoryview(memory)[4:])
    session = create(memory)
    with pytest.raises(BufferError):
        memory.close()
    del session
    gc.collect()
    memory.close()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": bytes(55)}, ValueError, "whole number of records"),
        ({"indices": memoryview(bytes(5))[1:]}, ValueError, "misaligned"),
        ({"indices": [0]}, TypeError, "bytes-like"),
        ({"hidden_in": np.zeros(128, np.float32)[::2]}, ValueError, "contiguous"),
        ({"logits": bytes(256)}, BufferError, "not writable"),
        ({"seconds": np.zeros(2)}, ValueError, "a total for each operation"),
    ],
    ids=["cut short", "misaligned", "list", "strided", "read-only", "seconds"],
)
def test_unusable_buffers_are_refused(changes, error, message):
    step = {"rows": make_rows(1, hidden=0), "indices": INDICES}
    step |= {"hidden_in": np.zeros(64, np.float32), "logits": np.zeros(64, np.float32)}
    session = identity_plan().open(Loaded(None)).native

    with pytest.raises(error, match=message):
        session.step(**step | changes)
    assert session.step(**step) == []


def test_a_step_releases_the_gil_and_refuses_a_second_call():
    session, x = identity_plan(512).open(Loaded(None), threads=1), np.ones((260, 512))
    refusals, over = [], threading.Event()

    def attempt(call, argument):
        try:
            call(argument)
        except _native.Failure as failure:
            refusals.append(failure)
            over.set()

    def interrupt():
        while not over.is_set():
            attempt(session.copy_slots, [])

    thread = threading.Thread(target=interrupt, daemon=True)
    thread.start()
    for _ in range(1000):
        if not over.is_set():
            attempt(session.apply, x)
    over.set()
    thread.join()

    np.testing.assert_array_equal(session.apply(x), x)
    assert "in the middle of another call" in refusals[0].args[1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("steps", [0, 1])
def test_a_forked_child_can_use_and_drop_a_session(steps):
    session, x = (
        identity_plan().open(Loaded("cpu"), threads=3),
        normal(np.random.default_rng(0), 40, 64),
    )
    session.apply(x)

    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)  # waiting for the parent's threads would never end
            right = all(np.array_equal(session.apply(x), x) for _ in range(steps))
            del session
            status = 0 if right else 1
        finally:
            os._exit(status)

    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(session.apply(x), x)


@every_runner
def test_a_step_leaves_the_callers_floating_point_mode_alone(runner):
    identity_plan().open(runner).apply(np.ones((1, 64)))

    assert (np.float32(2.0**-126) / np.float32(2)).view(np.uint32) == 1 << 22


@every_runner
def test_a_runner_knows_its_name_and_checks_the_threads_to_measure_with(runner):
    loaded = load_runner(runner.name)

    assert loaded.name == runner.name
    with pytest.raises(_native.Failure, match="0 threads is out of range"):
        loaded.measure_limits(0)
