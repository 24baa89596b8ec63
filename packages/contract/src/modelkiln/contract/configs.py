"""Sizes from a model's config, checked. Its decoder's are in `text_config`, or at the top."""

from typing import Any

from modelkiln.contract.errors import DamagedFileError


def setting(config: dict[str, Any], *names: str) -> int | None:
    """The first of these sizes that the config's decoder has."""
    for section in (config.get("text_config"), config):
        for name in names if isinstance(section, dict) else ():
            if section and (value := section.get(name)) is not None:
                if type(value) is not int or value < 1:
                    raise DamagedFileError(
                        f"{name} in the model's config.json or genai_config.json should be a "
                        f"number from 1, not {value!r}."
                    )
                return value
    return None


def context_of(config: dict[str, Any]) -> int | None:
    """The longest sequence that the config allows, if it says."""
    return setting(config, "max_position_embeddings", "n_positions")
