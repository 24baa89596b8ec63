"""Gives a test's `runner` each way of running each tier, and reports how they went."""

from collections import Counter, defaultdict

import pytest
from tier_driver import Driver
from tier_targets import TARGETS, Builds


@pytest.fixture(scope="session")
def builds(pytestconfig):
    return Builds(pytestconfig.cache.mkdir("tiers-plain"))


@pytest.fixture(scope="session", params=TARGETS, ids=lambda target: target.id)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def driver(builds, target):
    driver = Driver([*builds.launcher(target), builds.library(target)])
    yield driver
    driver.close()


@pytest.fixture
def runner(driver, target, request):
    if target.id == "x86_64-cpu_avx2-qemu" and "subnormal" in request.node.name:
        pytest.skip("qemu's F16C flushes subnormal halves along with floats; hardware does not")
    yield driver
    driver.destroy_sessions()


def pytest_terminal_summary(terminalreporter):
    outcomes, seconds = defaultdict(Counter), Counter()
    for outcome, reports in terminalreporter.stats.items():
        for report in (report for report in reports if isinstance(report, pytest.TestReport)):
            for target in (target for target in TARGETS if f"[{target.id}" in report.nodeid):
                outcomes[target][outcome] += 1
                seconds[target] += report.duration
    if outcomes:
        terminalreporter.section("how each tier ran")
    for target in (target for target in TARGETS if target in outcomes):
        counts = ", ".join(f"{count} {name}" for name, count in outcomes[target].items() if name)
        tier = f"{target.tier.machine} {target.tier.name}"
        terminalreporter.line(
            f"{tier:22} {target.describe():50} {counts} ({seconds[target]:.0f} s)"
        )
