"""The quantizer's kernels under ASan and UBSan."""

import pytest
from sanitized_builds import HERE, QUANTIZER
from tier_targets import run


@pytest.fixture
def tier(target):
    return ("avx2", "-mavx2") if "avx2" in target.tier.requires else ("baseline",)


def test_any_shape_and_any_bits(address_builds, tier):
    name, *flags = tier
    sources = (HERE / "quantizer_shapes.cpp", QUANTIZER / "kernels.cpp", QUANTIZER / "feedback.cpp")
    flags = (f"-DTIER={name}", f"-I{QUANTIZER}", *flags)

    assert int(run(address_builds.compile(f"quantizer-{name}", *flags, *sources))) > 0
