"""Refusals that several parts of an engine make."""

from modelkiln.contract.errors import InputError, LimitError


class PromptTooLongError(LimitError):
    """One that a shorter chat would cure, unlike a limit on an image."""


def engine_closed() -> InputError:
    return InputError("This engine is closed. Load it again with Engine.load.")
