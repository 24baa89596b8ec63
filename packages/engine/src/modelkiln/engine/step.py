"""The records of one step, as they are gathered."""

from array import array

from modelkiln.engine.runners.abi import NONE, PAGE_SLOTS, ROW, WANT_LOGITS
from modelkiln.engine.sequence import Generation, Sequence


class Step:
    __slots__ = ("embeddings", "indices", "rows", "sampled", "samplers", "scored", "served")

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self.samplers: list[bytes] = []
        self.indices = array("i")
        self.embeddings = bytearray()
        self.scored: list[tuple[Sequence, range]] = []  # the positions that want their logits
        self.sampled: list[Generation] = []
        # Each sequence, where its rows end, and where its page table starts in `indices`.
        self.served: list[tuple[Sequence, int, int]] = []

    def add(
        self, sequence: Sequence, end: int, wants: int, last_sampler: int, scored: int | None = None
    ) -> None:
        """A row for each token before `end` that is not cached. From `scored`, with its logits."""
        if scored is not None and scored < end:
            self.scored.append((sequence, range(scored, end)))
        pages, table = sequence.pages, len(self.indices)
        self.indices += pages
        self.served.append((sequence, end, table))
        images, offset, rows = sequence.images, sequence.offset, self.rows
        adapter = NONE if sequence.adapter is None else sequence.adapter.id
        for at in range(sequence.cached, end):
            slot = pages[at // PAGE_SLOTS] * PAGE_SLOTS + at % PAGE_SLOTS
            sampler = last_sampler if at == end - 1 else NONE
            token, embedding = sequence.tokens[at], NONE
            if at == scored:
                wants |= WANT_LOGITS
            x = y = z = at + offset
            if images is not None:
                x, y, z = images.position(at)
                x, y, z = x + offset, y + offset, z + offset
                if line := images.embeddings.get(at):
                    token, embedding = NONE, len(self.embeddings) // len(line)
                    self.embeddings += line
            rows.append(
                ROW.pack(
                    token, embedding, NONE, adapter, slot, x, y, z, table, at + 1, 0, 0, wants,
                    sampler,
                )
            )  # fmt: skip


def slot_of(pages: "array[int]", at: int) -> int:
    return pages[at // PAGE_SLOTS] * PAGE_SLOTS + at % PAGE_SLOTS
