"""The `modelkiln` command. It has no Python API: the stages have theirs."""

__all__: list[str] = []
