"""The fields of OpenAI's requests. Whatever is not honoured is refused by its name."""

import json
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from modelkiln.engine.options import MAX_LOGPROBS
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.settings import (
    MAX_CHOICES,
    MAX_JSON_VALUES,
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_Label = Annotated[str, Field(max_length=512)]

# Fields that are keywords of the engine as they stand.
_OPTIONS = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs"),
    *("response_format", "tools", "tool_choice", "parallel_tool_calls"),
}
_REMEDIES = {
    "functions": "Use tools.",
    "function_call": "Use tools and tool_choice.",
    "prediction": "Start the server with --speculation lookup, which guesses from the prompt.",
}


class Fields(BaseModel):
    """A JSON object, in which null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        # One more than there are fields holds an unknown one, and spares an error for each other.
        kept = (pair for pair in given.items() if pair[1] is not None)
        return dict(islice(kept, len(cls.model_fields) + 1))


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "high"] = "auto"


class Part(Fields):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    image_url: ImageUrl | None = None
    refusal: str | None = None


# Programs put an answer back into the chat as they got it. So these three also take what OpenAI's
# clients add to an answer, which repeats its other fields: `parsed_arguments`, `index`, `parsed`.
class Function(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True)


class Call(Fields):
    type: Literal["function"] = "function"
    id: str
    function: Function
    index: int | None = Field(None, exclude=True)


def _parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Content = Annotated[
    list[Part], Field(max_length=MAX_PARTS, fail_fast=True), BeforeValidator(_parts)
]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content = []
    name: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None


class Asking(Fields):
    """What both endpoints take. Those that are not OpenAI's are as in vLLM."""

    PROMPT: ClassVar[str]  # the field that holds it

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: int | None = None
    stop: _Stops = []
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] = 0  # -1 is off too
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    user: _Label | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = cls.model_validate(_json_object(body))
        except ValidationError as error:
            raise _named(error) from None
        fields.check()
        return fields

    def check(self) -> None:
        """Refuse what the types let through."""
        if self.stream_options is not None and not self.stream:
            raise ApiError("stream_options needs stream to be true.", "stream_options")

    def options(self) -> dict[str, Any]:
        """As keywords of `Engine.stream`."""
        return {name: value for name, value in self if name in _OPTIONS and value is not None}

    def labels(self) -> dict[str, Any]:
        """What the caller marked the request with, for the log."""
        marks = {"user", "safety_identifier", "prompt_cache_key", "metadata"}
        return self.model_dump(include=marks, exclude_none=True)

    def field_of(self, option: str) -> str:
        """The field that a keyword of the engine came from."""
        return {"adapter": "model", "prompt_logprobs": "logprobs"}.get(option, option)


class ChatFields(Asking):
    PROMPT = "messages"

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    safety_identifier: _Label | None = None
    prompt_cache_key: _Label | None = None
    metadata: Annotated[dict[str, Any], Field(max_length=16)] | None = None
    # Of these, only the value that says what this server does anyway.
    modalities: Annotated[list[Literal["text"]], Field(min_length=1, fail_fast=True)] | None = None
    prompt_cache_retention: Literal["in_memory"] | None = None
    service_tier: Literal["auto", "default"] | None = None
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"

    def check(self) -> None:
        super().check()
        if not all(isinstance(value, str) for value in (self.metadata or {}).values()):
            raise ApiError("The values of metadata must be strings.", "metadata")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def field_of(self, option: str) -> str:
        if option == "max_tokens" and self.max_completion_tokens:
            return "max_completion_tokens"
        return super().field_of(option)


class TextFields(Asking):
    PROMPT = "prompt"

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    def check(self) -> None:
        super().check()
        if self.best_of not in (None, self.n):
            raise ApiError("best_of is supported only when it equals n.", "best_of")
        if not self.max_tokens and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is true.", "max_tokens")

    def options(self) -> dict[str, Any]:
        scored = self.echo and (self.logprobs is not None or not self.max_tokens)
        return super().options() | {"prompt_logprobs": (self.logprobs or 0) if scored else None}


def _json_object(body: bytes) -> dict[str, Any]:
    if (values := sum(map(body.count, b",[{"))) > MAX_JSON_VALUES:
        raise ApiError(
            f"The body has {values:,} commas and brackets, over the limit of {MAX_JSON_VALUES:,}.",
            status=413,
        )
    try:
        found = json.loads(body)
    except RecursionError:
        raise ApiError("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {error}.") from None
    if not isinstance(found, dict):
        raise ApiError("The body must be a JSON object.")
    return found


def _named(error: ValidationError) -> ApiError:
    found = error.errors(include_url=False, include_input=False)
    first = min(found, key=lambda each: each["type"] == "missing")  # which a misspelling causes
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    param = "".join(steps).removeprefix(".") or None
    match first["type"]:
        case "extra_forbidden":
            remedy = _REMEDIES.get(str(first["loc"][-1]), "Leave it out.")
            return ApiError(
                f"{param} is not supported. {remedy}", param, code="unsupported_parameter"
            )
        case "literal_error":
            message = f"{param} is supported only as {first['ctx']['expected']}."
            return ApiError(message, param, code="unsupported_value")
        case "missing":
            return ApiError(f"{param} is required.", param, code="missing_required_parameter")
        case "model_type":
            return ApiError(f"{param} must be an object.", param, code="invalid_type")
    return ApiError(f"{param or 'The body'}: {first['msg']}.", param, code="invalid_value")
