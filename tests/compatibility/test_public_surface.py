"""The public names, parameters, flags, extras, routes and variables, against a committed list."""

import pytest
from public_surface import LISTED, surface


@pytest.fixture(scope="module")
def present():
    return set(surface())


def test_nothing_public_has_gone(present):
    gone = sorted(set(LISTED.read_text().splitlines()) - present)
    assert not gone, "\n".join(["These were released, so they must keep working:", *gone])


def test_everything_public_is_written_down(present):
    new = sorted(present - set(LISTED.read_text().splitlines()))
    remedy = "If these are meant to be public, run `python tests/compatibility/public_surface.py`:"
    assert not new, "\n".join([remedy, *new])
