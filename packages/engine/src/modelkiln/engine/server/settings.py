"""What a server is started with, and the limits that every server has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.engine.engine import Engine
from modelkiln.engine.speculation.choice import Speculation

MAX_BODY_BYTES = 16 << 20
MAX_JSON_VALUES = 1 << 18  # parsing holds the GIL, and each takes far more than its bytes
MAX_MESSAGES, MAX_PARTS = 4096, 256
MAX_CHOICES = 64
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

_CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS = 32, 1 << 16


def max_characters(max_input_len: int) -> int:
    """A longer prompt is refused unread: a megabyte takes a second and 100 MB to tokenize."""
    return max(_CHARACTERS_PER_TOKEN * max_input_len, _LEAST_CHARACTERS)


@dataclass(frozen=True)
class Settings:
    """Plain data, so that it can be sent to another process. Times are in seconds."""

    engine: Path
    name: str
    threads: int | None = None
    runner: str | None = None
    max_image_tokens: int | None = None
    speculation: Speculation = "auto"
    tree_size: int | None = None
    prefix_cache: bool = True
    provider: str | None = None
    adapters: Mapping[str, Path] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    local_only: bool = True  # whether it listens on loopback alone
    max_queue: int = 128
    stream_interval: float = 0.025
    client_timeout: float = 60.0
    drain_timeout: float = 30.0

    def load(self) -> Engine:
        engine = Engine.load(
            self.engine,
            self.threads,
            self.runner,
            max_image_tokens=self.max_image_tokens,
            speculation=self.speculation,
            tree_size=self.tree_size,
            prefix_cache=self.prefix_cache,
            provider=self.provider,
        )
        try:
            for name, folder in self.adapters.items():
                engine.load_adapter(name, folder)
        except BaseException:
            engine.close()
            raise
        return engine
