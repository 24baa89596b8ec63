from collections.abc import Sequence

from typing_extensions import Buffer

RECORD_SIZES: tuple[int, int, int]

class Failure(Exception):
    args: tuple[int, str]

class Device:
    name: str
    driver: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int
    wave: int
    units: int

class Runner:
    def __init__(self, path: bytes) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def has_device(self) -> bool: ...
    def device(self) -> Device | None: ...
    def session_bytes(
        self,
        ops: Buffer,
        buffer_widths: Sequence[int],
        weight_bytes: int,
        logits: tuple[int, int, int],
        max_rows: int,
        page_count: int,
        cache_type: int,
    ) -> int: ...
    def measure_limits(self, threads: int) -> tuple[float, float]: ...

class Session:
    def __init__(
        self,
        runner: Runner,
        ops: Buffer,
        buffer_widths: Sequence[int],
        weights: Buffer,
        logits: tuple[int, int, int],
        max_rows: int,
        page_count: int,
        cache_type: int,
        threads: int,
    ) -> None: ...
    def step(
        self,
        rows: Buffer,
        indices: Buffer,
        samplers: Buffer | None = None,
        logits: Buffer | None = None,
        seconds: Buffer | None = None,
        embeddings: Buffer | None = None,
        hidden_in: Buffer | None = None,
        hidden_out: Buffer | None = None,
    ) -> list[int]: ...
    def add_adapter(self, data: Buffer) -> int: ...
    def drop_adapter(self, number: int) -> None: ...
    def copy_slots(self, pairs: Buffer) -> None: ...
    def release_pages(self, first_page: int) -> None: ...
