"""`serve`: its flags, which the `modelkiln` command shares, and the engine's own command."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.contract import InputError, progress
from modelkiln.engine.extras import SERVING, require
from modelkiln.engine.flags import LoadFlags, flag, with_flags
from modelkiln.engine.limits import check_limit
from modelkiln.engine.server.settings import Settings
from modelkiln.engine.speculation.choice import NAMES

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+")
_DAY_S = 86400


@dataclass(frozen=True)
class ServeFlags(LoadFlags):
    host: Annotated[str, flag("H", "The address to listen on.", "--host")] = "127.0.0.1"
    port: Annotated[int, flag("N", "0 takes any that is free.")] = 8000
    name: Annotated[
        str | None, flag("NAME", "What requests call the model. Default: as typed.", "--name")
    ] = None
    api_key: Annotated[
        str | None, flag("KEY", "That clients must send. Default: MODELKILN_API_KEY, or none.")
    ] = None
    cors_origin: Annotated[
        list[str] | None, flag("ORIGIN", "Let this site's pages call it. May be repeated.")
    ] = None
    adapter: Annotated[
        list[str] | None, flag("NAME=FOLDER", "A LoRA adapter, as a model. May be repeated.")
    ] = None
    max_queue: Annotated[int, flag("N", "How many choices may wait for the batch.")] = (
        Settings.max_queue
    )
    stream_interval: Annotated[
        float, flag("S", "Join tokens that come within S seconds. 0 sends each on its own.")
    ] = Settings.stream_interval
    client_timeout: Annotated[
        float, flag("S", "Drop a client that takes longer to send, or stops reading.")
    ] = Settings.client_timeout
    drain_timeout: Annotated[float, flag("S", "How long requests may go on after SIGTERM.")] = (
        Settings.drain_timeout
    )
    ray: Annotated[str | None, flag("ADDRESS", "Serve from this Ray cluster.")] = None
    replicas: Annotated[int | None, flag("N", "Copies of the engine on it. Default: 1.")] = None

    def __post_init__(self) -> None:
        for name, least, most in [
            ("port", 0, 65535),
            ("max_queue", 0, math.inf),
            ("stream_interval", 0, 10),
            ("client_timeout", 0.1, _DAY_S),
            ("drain_timeout", 0, _DAY_S),
        ]:
            if not least <= (value := getattr(self, name)) <= most:
                bound = f"at most {most:,}" if value > most else f"at least {least}"
                raise InputError(f"--{name.replace('_', '-')} must be {bound}, not {value}.")
        if self.replicas is not None:
            check_limit("--replicas", self.replicas)
        if self.replicas is not None and self.ray is None:
            raise InputError("--replicas needs --ray ADDRESS. One machine's engine batches alone.")
        if self.ray is not None and "client_timeout" in self.given:
            raise InputError(
                "--client-timeout cannot be honoured with --ray, whose proxy buffers for a client "
                "that stops reading. Leave it out."
            )
        if self.name == "":
            raise InputError("--name is empty. Give the name that requests are to use.")
        for origin in self.cors_origin or ():
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"--cors-origin must be like https://example.com, or *, not {origin!r}."
                )
        super().__post_init__()

    def settings(self, model: str) -> Settings:
        """For the engine `model`. Paths are absolute, as Ray's workers start elsewhere."""
        name, loading, drafter = self.name or model, self.loading, self.speculation
        if drafter not in NAMES and Path(drafter).is_dir():
            loading["speculation"] = str(Path(drafter).absolute())
        return Settings(
            Path(model).absolute(),
            name,
            **loading,
            adapters=self._adapters(name),
            api_key=self._key(),
            cors_origins=tuple(self.cors_origin or ()),
            max_queue=self.max_queue,
            stream_interval=self.stream_interval,
            client_timeout=self.client_timeout,
            drain_timeout=self.drain_timeout,
        )

    def _adapters(self, model: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for given in self.adapter or ():
            name, _, rest = given.partition("=")
            folder = Path(os.path.expanduser(rest))  # noqa: PTH111 - pathlib's can raise
            if not name or not rest or not folder.is_dir():
                raise InputError(
                    f"--adapter needs NAME=FOLDER, with a PEFT adapter's folder, not {given!r}."
                )
            if name in found or name == model:
                raise InputError(f"Two models are called {name!r}. Give each its own name.")
            found[name] = folder.absolute()
        return found

    def _key(self) -> str | None:
        from modelkiln.engine.server.addresses import KEY_VARIABLE

        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        # An empty one is likelier an unset shell variable than a wish for no key.
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            source = KEY_VARIABLE if self.api_key is None else "--api-key"
            raise InputError(f"{source} must be printable ASCII with no spaces, and not empty.")
        return key


def launch(model: str, flags: ServeFlags, complete: Callable[[Settings], Settings]) -> None:
    """Serve until a signal. `complete` may build an engine, so all else is checked before it."""
    from modelkiln.engine.server.addresses import Address

    settings, address = flags.settings(model), Address.of(flags.host, flags.port)
    settings = replace(settings, local_only=address.is_loopback)
    if not settings.local_only and settings.api_key is None:
        address.warn_of_no_key()
    for library in SERVING:
        require(library)

    def ready(url: str) -> None:
        progress.note(f"Serving {', '.join([settings.name, *settings.adapters])} at {url}/v1")
        print(f"{url}/v1", flush=True)

    if flags.ray is not None:
        from modelkiln.engine.cluster.connection import reach
        from modelkiln.engine.cluster.serving import serve_on_ray

        reach(flags.ray)
        replicas = flags.replicas or 1
        serve_on_ray(complete(settings), flags.ray, replicas, flags.host, flags.port, ready)
        return
    with address.reserved() as bound:
        from modelkiln.engine.server.hosting import host

        host(complete(settings), bound, ready)


@with_flags
def serve(
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="The engine's folder.")],
    *,
    flags: ServeFlags,
) -> None:
    """Serve an engine through OpenAI's API.

    Example: modelkiln-engine serve smol-engine --port 8000
    """
    launch(engine, flags, lambda settings: settings)
