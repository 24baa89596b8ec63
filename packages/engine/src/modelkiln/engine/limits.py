"""What an engine is built to take."""

from dataclasses import asdict, dataclass

from modelkiln.contract.errors import InputError, LimitError

DEFAULT_INPUT_LEN, DEFAULT_CAPACITY, DEFAULT_BATCH_SIZE, DEFAULT_TREE_SIZE = 1024, 4096, 4, 60
MAX_RANK = 1024

_MOST = {
    "max_batch_size": 1024,
    "max_lora_rank": MAX_RANK,
    "max_verify_tree_size": 256,
    "max_draft_tree_size": 256,
}
_MAX_CACHED_TOKENS = 10**9  # with each sequence rounded up to a page, under a runner's 2**30 slots


@dataclass(frozen=True)
class Limits:
    max_input_len: int
    max_kv_cache_capacity: int  # tokens of one sequence, prompt and answer together
    max_batch_size: int
    max_lora_rank: int = 0  # 0 takes no adapters
    max_verify_tree_size: int = DEFAULT_TREE_SIZE  # rows of one verification, its root among them
    max_draft_tree_size: int = DEFAULT_TREE_SIZE  # rows of one pass of a draft

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_limit(name, value)
        if self.max_input_len > self.max_kv_cache_capacity:
            raise InputError(
                f"max_input_len is {self.max_input_len:,}, but a prompt must fit "
                f"max_kv_cache_capacity, which is {self.max_kv_cache_capacity:,}. Change either."
            )
        if (tokens := self.max_batch_size * self.max_kv_cache_capacity) > _MAX_CACHED_TOKENS:
            raise LimitError(
                f"max_batch_size times max_kv_cache_capacity is {tokens:,}, over the limit of "
                f"{_MAX_CACHED_TOKENS:,} cached tokens. Lower either."
            )


def check_limit(name: str, value: object) -> None:
    least = 0 if name == "max_lora_rank" else 1
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}.")
    if value > _MOST.get(name, value):
        raise InputError(f"{name} is {value:,}, over the limit of {_MOST[name]:,}.")
