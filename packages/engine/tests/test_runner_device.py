"""What a runner with a device adds: its own memory, and the traffic to and from it."""

import mmap
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from kernel_plans import Batch, Plan, assert_close, every_runner, make_rows, make_samplers
from kernel_reference import Matrix, normal

from modelkiln.engine import _native
from modelkiln.engine.lora.fitting import Update
from modelkiln.engine.lora.layout import pack_adapter
from modelkiln.engine.runners import abi

pytestmark = every_runner

WIDTH = 64


@pytest.fixture(autouse=True)
def only_with_a_device(runner):
    if not runner.native.has_device:
        pytest.skip("a CPU runner has no device")


def copying_plan(width=WIDTH):
    plan = Plan()
    plan.add("map", width, a=plan.inputs(width)[0])
    return plan


def linear_plan():
    plan = Plan()
    weight = plan.matrix(Matrix.of_floats("fp32", np.eye(WIDTH)))
    plan.add("linear", WIDTH, a=plan.inputs(WIDTH)[0], weight=weight)
    return plan


def packed_ops(plan):
    return b"".join(map(abi.pack_op, plan.ops))


def session_bytes(runner, plan, pages=1):
    settings = (len(plan.weights), plan.ops[-1].out, 1, pages, abi.TYPES["fp32"])
    return runner.native.session_bytes(packed_ops(plan), plan.widths, *settings)


def run_apart(runner, code, **settings):
    """In a new process, since a driver reads its settings once."""
    code = f"import sys; from kernel_plans import Loaded; runner = Loaded(sys.argv[1])\n{code}"
    options = {"cwd": Path(__file__).parent, "env": os.environ | settings, "text": True}
    command = [sys.executable, "-c", code, runner.name]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_the_device_is_described(runner):
    device = runner.native.device()

    assert device.name
    assert device.units > 0
    assert 0 < device.free_bytes <= device.total_bytes
    asked = os.environ.get("MODELKILN_SUB_GROUP_SIZE")
    assert device.wave in ([int(asked)] if asked else [32, 64])


def test_a_size_of_sub_group_that_no_kernel_has_is_refused(runner, monkeypatch):
    monkeypatch.setenv("MODELKILN_SUB_GROUP_SIZE", "16")

    with pytest.raises(_native.Failure, match="must be 32 or 64, not '16'"):
        copying_plan().open(runner)


def test_the_host_may_drop_the_weights(runner):
    plan, x = linear_plan(), normal(np.random.default_rng(0), 1, WIDTH).astype("f4")
    logits, settings = np.zeros_like(x), (plan.ops[-1].out, 1, 1, 0, 1)
    with mmap.mmap(-1, len(plan.weights)) as weights:
        weights.write(plan.weights)
        session = _native.Session(runner.native, packed_ops(plan), plan.widths, weights, *settings)

    session.step(make_rows(1, hidden=0), bytes(4), logits=logits, hidden_in=x)

    np.testing.assert_array_equal(logits, x)


def test_only_the_tensors_in_use_take_memory_and_a_shared_one_once(runner):
    plan, table = Plan(), np.zeros((1024, 64))
    first, second = plan.floats(table), plan.floats(table)
    (x,) = plan.inputs(128)
    plan.add("rotary", 128, a=x, weight=first, bias=second, head_size=128)
    both = session_bytes(runner, plan)
    plan.ops.pop(), plan.widths.pop()
    plan.add("rotary", 128, a=x, weight=second, bias=second, head_size=128)

    assert both - session_bytes(runner, plan) == 4 * table.size


def test_a_buffer_takes_what_its_views_reach_whatever_is_declared(runner):
    plan = copying_plan()
    needed = session_bytes(runner, plan)
    plan.widths = [2**24] * len(plan.widths)

    assert session_bytes(runner, plan) == needed


def test_running_out_of_memory_gives_the_sizes_and_harms_nothing(runner):
    plan, pages = Plan(), 2**22
    (x,) = plan.inputs(4096)
    plan.add("attention", 4096, a=x, b=x, c=x, head_size=128)
    needed = session_bytes(runner, plan, pages)

    with pytest.raises(_native.Failure) as failure:
        plan.open(runner, max_rows=1, pages=pages)

    status, message = failure.value.args
    sizes = re.fullmatch(r"out of device memory: (\d+) MiB .* has (\d+) of (\d+) free", message)
    assert status == abi.NO_MEMORY
    assert 1 <= needed / (pages * abi.PAGE_SLOTS * 2 * 4096 * 4) < 1.01
    assert int(sizes[1]) == -(-needed // 2**20)
    assert int(sizes[3]) == runner.native.device().total_bytes // 2**20
    assert (copying_plan().open(runner).apply(np.ones((1, WIDTH))) == 1).all()


def check_a_cache_in_slabs(runner):
    """With at most 128 MiB in one allocation. A page of a layer has 16 KiB."""
    plan, lines = Plan(), normal(np.random.default_rng(0), 2, 3 * WIDTH)
    for values in plan.inputs(WIDTH, WIDTH, WIDTH):
        out = plan.add("attention", WIDTH, a=values, b=values, c=values, head_size=WIDTH, scale=0)
        plan.add("tap", a=out)
    with pytest.raises(_native.Failure, match=r"129 MiB in one piece, and .* at most 128"):
        plan.open(runner, out, max_rows=1, pages=8200)
    session, last = plan.open(runner, out, max_rows=1, pages=3000), 2999

    Batch().run([0], [0], hidden=0).step(session, hidden_in=lines)
    session.copy_slots([(0, last * abi.PAGE_SLOTS)])
    outputs = Batch().run([last], [1], hidden=1, wants=2).step(session, hidden_in=lines)

    assert_close(outputs.hidden, lines.mean(axis=0, keepdims=True))


def test_a_cache_may_be_larger_than_the_largest_allocation(runner):
    """As that of an 8B model at 32k positions is on Intel's GPUs."""
    if runner.native.device().is_gpu:
        pytest.skip("only SYCL's CPU device lets the limit be lowered")
    check = f"import {Path(__file__).stem} as tests; tests.check_a_cache_in_slabs(runner)"
    run_apart(runner, check, CL_CONFIG_CPU_FORCE_MAX_MEM_ALLOC_SIZE="128MB")


def test_more_logits_than_one_download_holds(runner):
    width, lines = 2**18, np.arange(35) % 3  # 32 lines fill it
    x = np.random.default_rng(0).random((3, width), np.float32)
    rows = make_rows(35, hidden=lines, sampler=[0] + [abi.NONE] * 34)
    session = copying_plan(width).open(runner, max_rows=35)

    outputs = session.step(rows, hidden_in=x, samplers=make_samplers(1, temperature=0))

    assert np.array_equal(outputs.logits, x[lines])
    assert outputs.tokens == [x[0].argmax()]


def test_more_indices_than_the_upload_was_made_for(runner):
    session, x = copying_plan().open(runner, max_rows=1), np.arange(1.0, WIDTH + 1)[None]
    indices = np.r_[np.zeros(100_000), WIDTH - 1, 1]
    sampler = make_samplers(1, temperature=0, presence_penalty=2, seen=100_000, seen_count=1)

    outputs = session.step(
        make_rows(1, hidden=0, sampler=0), indices, hidden_in=x, samplers=sampler
    )

    assert outputs.tokens == [WIDTH - 2]
    np.testing.assert_array_equal(outputs.logits, x)


def test_adapters_come_and_go_while_another_thread_steps(runner):
    rng, plan = np.random.default_rng(0), linear_plan()
    session, x = plan.open(runner), normal(rng, 2, WIDTH)

    def add(rank):
        down, up = (normal(rng, *shape).astype("f4") for shape in ((rank, WIDTH), (WIDTH, rank)))
        update = Update(1, "linear", np.arange(WIDTH), down, up, None)
        return session.native.add_adapter(pack_adapter(plan.ops, [update])), x + x @ down.T @ up.T

    def check(number, expected):
        assert_close(session.apply(x, adapter=number), expected, 1e-3)  # adapters may be fp16

    first = add(4)
    with ThreadPoolExecutor(1) as other:
        steps = other.submit(lambda: [check(*first) for _ in range(20)])
        for rank in range(8, 200, 24):  # each widens the scratch that the steps use
            session.native.drop_adapter(add(rank)[0])
        steps.result()
    check(*add(200))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_the_device_is_not_its_own(runner):
    session, x = copying_plan().open(runner), np.ones((1, WIDTH))
    session.native.add_adapter(bytes(64))

    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            for call in (lambda: session.apply(x), lambda: copying_plan().open(runner)):
                with pytest.raises(_native.Failure, match=r"was forked .* 'spawn'"):
                    call()
            session = None
            status = 0
        finally:
            os._exit(status)

    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(session.apply(x), x)


TRACED = """
from kernel_plans import Batch, make_samplers
from test_kernel_model import Decoder
session = Decoder("q4", True, "fp16").open(runner)
print("STEP", flush=True)
Batch().run([0], [0], token=1, sampler=0).step(session, samplers=make_samplers(1, temperature=0))
print("STEP", flush=True)
"""


def test_a_step_allocates_nothing_and_copies_once_each_way(runner):
    """As SYCL's own trace of its calls to the driver has it."""
    if not runner.native.name.startswith("oneapi"):
        pytest.skip("only SYCL traces its calls")

    trace = run_apart(runner, TRACED, SYCL_UR_TRACE="2")

    before, during, _ = (re.findall(r"---> (ur\w+)", part) for part in trace.split("STEP\n"))
    assert "urUSMDeviceAlloc" in before
    assert [call for call in during if "USM" in call] == ["urEnqueueUSMMemcpy"] * 2
    # Eight for each of two layers, and then the embedding, the head, its copy and the argmax's two.
    assert sum("KernelLaunch" in call for call in during) <= 2 * 8 + 5
    assert during.count("urQueueFinish") + during.count("urEventWait") == 1
