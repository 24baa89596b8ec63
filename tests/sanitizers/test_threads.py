"""The thread pool, and the kernels' ways of sharing out their work, under TSan."""

import subprocess

import pytest
import test_kernel_attention as attention
import test_kernel_lora as lora
import test_kernel_model as model
import test_kernel_sampling as sampling
from sanitized_builds import HERE
from tier_targets import run

SHARED_OUT = {
    "a decoder": (model.test_other_rows_in_the_step_change_no_bit, ("q4", True, "fp16")),
    "trees": (model.test_a_tree_and_its_accepted_path_equal_plain_decoding, ("q8", True, "int8")),
    "segments": (attention.test_long_contexts_on_scattered_pages, "fp16", 0),
    "adapters": (
        lora.test_rows_with_different_adapters_match_numpy_and_their_solo_runs,
        "q4-int8",
        False,
    ),
    "sampling": (sampling.test_a_draw_depends_on_neither_the_batch_nor_the_threads,),
}


@pytest.fixture(scope="module")
def stress(thread_builds):
    return thread_builds.compile("pool_stress", HERE / "pool_stress.cpp")


def test_the_pool_runs_each_item_once_and_orders_its_jobs(stress):
    run(stress, timeout=300)


def test_a_race_within_a_job_is_reported(stress):
    done = subprocess.run(
        [stress, "race"], capture_output=True, text=True, timeout=300, check=False
    )

    assert done.returncode
    assert "ThreadSanitizer: data race" in done.stderr


@pytest.mark.parametrize("work", SHARED_OUT)
def test_the_kernels_have_no_race(thread_runner, work):
    test, *arguments = SHARED_OUT[work]
    test(thread_runner, *arguments)
