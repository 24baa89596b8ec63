"""Many clients at once, a tenth of whose requests hang up, against the library's solo answers."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import openai

from modelkiln.engine import Completion, Engine

TIMEOUT = 600  # seconds, after which an answer counts as lost

# "left": it hung up as planned, and what it had got by then was right.
Verdict = Literal["right", "left", "wrong", "mixed", "lost"]

_OPENINGS = ("", "You answer questions about pottery, in few words. ", "You are a kiln. " * 4)
_WORDS = ("clay", "glaze", "slip", "cone", "bisque", "wheel", "ash", "salt", "grog", "oxide")
_PATIENCE = 0.05  # seconds, of a client that hangs up on an answer that is not streamed


@dataclass(frozen=True)
class Case:
    text: str
    chat: bool
    streamed: bool
    seed: int | None  # None is greedy
    tokens: int
    # It asks for an answer without end, and hangs up after this many events, if streamed.
    leaves_after: int | None

    @property
    def prompt(self) -> Any:
        return [{"role": "user", "content": self.text}] if self.chat else self.text

    @property
    def sampling(self) -> dict[str, Any]:
        return {"temperature": float(self.seed is not None), "seed": self.seed}

    def solo(self, engine: Engine) -> Completion:
        endless = self.leaves_after is not None
        options = {"max_tokens": self.tokens, "ignore_eos": endless, **self.sampling}
        return engine.generate(self.prompt, **options)


def cases(count: int) -> list[Case]:
    """No two prompts are equal, and many begin alike, so the prefix cache is at work."""
    draw = random.Random(0)
    return [
        Case(
            f"{draw.choice(_OPENINGS)}{' '.join(draw.sample(_WORDS, draw.randint(1, 5)))} {number}",
            chat=draw.random() < 0.5,
            streamed=draw.random() < 0.5,
            seed=draw.choice([None, number]),
            tokens=draw.randint(4, 20),
            leaves_after=draw.randrange(4) if number % 10 == 5 else None,
        )
        for number in range(count)
    ]


async def run_load(
    url: str,
    model: str,
    answers: dict[Case, Completion],
    clients: int,
    after_each: Callable[[int], Awaitable[None]] | None = None,
) -> Counter[Verdict]:
    """Each client has its own connection. `after_each` gets the count of ended requests."""
    waiting, texts = iter(answers.items()), {answer.text for answer in answers.values()}
    verdicts: Counter[Verdict] = Counter()

    async def visit() -> None:
        # No TLS is used, and loading the certificates would be most of a client's cost.
        transport = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=url, api_key="unused", max_retries=0, timeout=TIMEOUT, http_client=transport
        ) as client:
            for case, expected in waiting:
                verdict = await _judge(client, model, case, expected, texts)
                verdicts[verdict] += 1
                if after_each is not None:
                    await after_each(verdicts.total())

    await asyncio.gather(*(visit() for _ in range(clients)))
    return verdicts


async def _judge(
    client: openai.AsyncOpenAI, model: str, case: Case, expected: Completion, texts: set[str]
) -> Verdict:
    try:
        replies = await _replies(client, model, case)
    except openai.APIError as error:
        impatient = case.leaves_after is not None and not case.streamed
        return "left" if impatient and isinstance(error, openai.APITimeoutError) else "lost"
    choices = [choice for reply in replies for choice in reply.choices]
    text = "".join(_text(case, choice) or "" for choice in choices)
    if len({reply.id for reply in replies}) > 1:
        return "mixed"
    if case.leaves_after is not None:
        start = expected.text.rstrip("\ufffd")  # its last character may have been cut
        return "left" if start.startswith(text) or text.startswith(start) else "wrong"
    if not choices or choices[-1].finish_reason is None or (usage := replies[-1].usage) is None:
        return "lost"
    if text != expected.text:
        return "mixed" if text in texts else "wrong"
    found = (choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens)
    wanted = (expected.finish_reason, expected.prompt_tokens, len(expected.token_ids))
    return "right" if found == wanted else "wrong"


async def _replies(client: openai.AsyncOpenAI, model: str, case: Case) -> list[Any]:
    """The response, or the events that the client stayed for."""
    fields = {"model": model, "max_tokens": case.tokens, **case.sampling}
    if case.leaves_after is not None:
        fields |= {"max_tokens": 1 << 30, "extra_body": {"ignore_eos": True}}
    if case.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    elif case.leaves_after is not None:
        fields["timeout"] = openai.Timeout(TIMEOUT, read=_PATIENCE)
    if case.chat:
        reply = await client.chat.completions.create(messages=case.prompt, **fields)
    else:
        reply = await client.completions.create(prompt=case.prompt, **fields)
    if not case.streamed:
        return [reply]
    events: list[Any] = []
    async with reply:
        while len(events) != case.leaves_after and (event := await anext(reply, None)):
            events.append(event)
    return events


def _text(case: Case, choice: Any) -> Any:
    if not case.chat:
        return choice.text
    return (choice.delta if case.streamed else choice.message).content
