"""The actor of Ray Data's pool: one engine, which answers blocks of requests."""

import json
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.engine.batch_file import Request
from modelkiln.engine.cluster.shipping import Origin, Parcel, Receiver
from modelkiln.engine.engine import Engine
from modelkiln.engine.responding import Demands, Response, respond, response_to
from modelkiln.engine.text.content import parts_of


@dataclass(frozen=True)
class Job:
    origin: Origin
    engine: Parcel
    draft: Parcel | None
    adapters: Mapping[str, Parcel]
    loading: dict[str, Any]
    demands: Demands
    options: dict[str, Any]


class Answerer:
    """A row in is `block`, pickled requests with their indices. A row out is `response`, JSON.

    A response with no `request_idx` says why the engine could not be loaded. Raised, that would
    reach the user inside a traceback.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._receiver = job, Receiver(job.origin)
        self._refusal: str | None = None
        folder, loading = self._receiver.folder, job.loading
        try:
            if job.draft is not None:
                loading = loading | {"speculation": folder(job.draft)}
            self._engine = Engine.load(folder(job.engine), **loading)
            adapters = {name: folder(parcel) for name, parcel in job.adapters.items()}
            self._size = replace(job.demands, adapters=adapters).prepare(self._engine)
        except (ModelkilnError, OSError) as error:
            self._refusal = str(error)

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, list[str]]:
        if self._refusal is None:
            requests = [each for block in rows["block"] for each in pickle.loads(block)]
            responses = list(self._respond(requests))
        else:
            responses = [{"error": self._refusal}]
        for response in responses:
            if "error" in response:
                response["error"] = self._receiver.reworded(response["error"])
        return {"response": [json.dumps(response) for response in responses]}

    def _respond(self, requests: list[tuple[int, Request]]) -> Iterator[Response]:
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            ready = []
            for index, request in requests:
                try:
                    for place, part in enumerate(_image_parts(request)):
                        spare = Path(folder, f"{index}-{place}.image")
                        part["image"] = self._receiver.image(part["image"], spare)
                    ready.append((index, request))
                except ModelkilnError as error:
                    yield response_to(index, error)
            yield from respond(self._engine, ready, self._job.options, self._size)


def _image_parts(request: Request) -> list[Any]:
    messages: Any = request.prompt if request.has_images else ()
    parts = (part for message in messages for part in parts_of(message["content"]))
    return [part for part in parts if part["type"] == "image"]
