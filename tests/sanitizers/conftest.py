"""A test's `runner` is under ASan and UBSan, or under TSan if the test has `thread_runner`."""

import pytest
from sanitized_builds import BEST, RUNNABLE, Builds
from tier_driver import Driver


def pytest_addoption(parser):
    parser.addoption("--every-tier", action="store_true", help="and not only this CPU's best")
    parser.addoption("--mutants", type=int, default=40, help="how many plans to damage")
    parser.addoption("--first-seed", type=int, default=0, help="of those plans")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        targets = RUNNABLE if metafunc.config.getoption("every_tier") else [BEST]
        metafunc.parametrize("target", targets, ids=lambda target: target.id, scope="session")


@pytest.fixture(scope="session")
def address_builds(pytestconfig):
    return Builds(pytestconfig.cache.mkdir("sanitize-address"), "address")


@pytest.fixture(scope="session")
def thread_builds(pytestconfig):
    return Builds(pytestconfig.cache.mkdir("sanitize-thread"), "thread")


@pytest.fixture(scope="session")
def driver(address_builds, target):
    driver = Driver(address_builds.driver(target))
    yield driver
    driver.close()  # leaks are reported now


@pytest.fixture
def runner(driver):
    yield driver
    driver.destroy_sessions()


@pytest.fixture
def thread_runner(thread_builds):
    """TSan lets a program go on, and gives it a failing status at its end."""
    driver = Driver(thread_builds.driver(BEST))
    yield driver
    driver.destroy_sessions()
    driver.close()
