"""The engine's own tests of its runners, under ASan and UBSan with guard pages."""

from test_cases import *  # noqa: F403
