"""Adding our application to a cluster's Ray Serve, beside any others, and removing it."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, ModelkilnError
from modelkiln.engine.cluster import sizing
from modelkiln.engine.cluster.connection import failure
from modelkiln.engine.cluster.replica import REFUSAL, Replica, Served
from modelkiln.engine.cluster.routing import LeastBusy
from modelkiln.engine.cluster.shipping import Parcel, offering, total_size
from modelkiln.engine.server.addresses import Address, url_of
from modelkiln.engine.server.settings import Settings

_DEPLOYMENT = "modelkiln"
# Past the queue's places: the batch, and requests that are only being refused. Within this Serve
# holds nothing back, so a full server's 429 is the application's own.
_HEADROOM = 2048
_HEAD = "node:__internal_head__"  # the resource by which `ray.nodes` tells the head node


@contextmanager
def deployed(
    settings: Settings, replicas: int, host: str, port: int
) -> Iterator[tuple[str, Any, str]]:
    """Yields the application's name, its handle and its URL."""
    engine, draft = Parcel.engine(settings.engine), Parcel.draft(str(settings.speculation))
    memory = total_size(engine, draft, *map(Parcel.adapter, settings.adapters.values()))
    devices = (settings.runner, settings.provider)
    share = sizing.choose_share(sizing.live_nodes(), replicas, memory, settings.threads, *devices)
    settings = replace(settings, threads=share.threads)
    name = "modelkiln-" + re.sub(r"[^A-Za-z0-9_.]+", "-", settings.name).strip("-")
    with ExitStack() as stack:
        try:
            origin = stack.enter_context(offering(name))
        except ray.exceptions.ActorAlreadyExistsError:
            raise InputError(
                f"Another command serves {name} on this cluster. Stop it, or give another --name."
            ) from None
        url = stack.enter_context(_proxy(host, port))
        prefix = _make_way(name)
        sizing.note_if_busy(share, replicas)
        stack.callback(_delete, name)
        title = f"Starting {sizing.plural(replicas, 'replica')} on Ray, each with {share}"
        with progress.stage(title):
            served = Served(settings, origin, engine, draft)
            handle = _run(_application(served, replicas, share), name, prefix)
        yield name, handle, url + prefix.rstrip("/")


def _application(served: Served, replicas: int, share: sizing.Share) -> Any:
    places = served.settings.max_queue + _HEADROOM
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=_DEPLOYMENT,
        num_replicas=replicas,
        ray_actor_options=share.reserved,
        request_router_config=RequestRouterConfig(request_router_class=LeastBusy),
        max_ongoing_requests=places,
        max_queued_requests=places,  # while no replica is up
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        max_constructor_retry_count=1,  # at the start; a lost replica is tried for ever
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=served.settings.drain_timeout + 1,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(served)


def _run(application: Any, name: str, prefix: str) -> Any:
    """`serve.run` would wait for ever, in silence, if one node's replica failed and others ran."""
    target = serve.RunTarget(application, name=name, route_prefix=prefix)
    (handle,) = serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
    while (ours := serve.status().applications.get(name)) and ours.status != "RUNNING":
        cause = "".join(each.message for each in ours.deployments.values()) or ours.message
        if refusal := re.search(f'{REFUSAL}(".*")', cause):
            raise ModelkilnError(json.loads(refusal[1]))
        if ours.status == "DEPLOY_FAILED" or "failed to start" in cause:
            progress.debug(cause)
            raise failure(cause)
        time.sleep(0.1)
    return handle


@contextmanager
def _proxy(host: str, port: int) -> Iterator[str]:
    """Yields its URL. A cluster has one, for all its applications."""
    address = Address.of(host, port)
    host = address.place[0]
    head = next(node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"])
    on_head = head["NodeID"] == ray.get_runtime_context().get_node_id()
    shown = host
    if not on_head and host in ("0.0.0.0", "::"):
        shown = head["NodeManagerAddress"]
    elif not on_head:
        progress.note(f"{host} is an address of the head node, {head['NodeManagerAddress']}.")
    # Only the dashboard, which may be off, has a public way to ask.
    if (client := _get_global_client(raise_if_no_controller_running=False)) is not None:
        yield url_of(shown, _shared_port(client.http_config, host, port))
        return
    if on_head or not port:
        with address.reserved() as bound:
            port = bound.getsockname()[1]
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
        yield url_of(shown, port)
    finally:
        if not serve.status().applications:
            serve.shutdown()


def _shared_port(running: Any, host: str, port: int) -> int:
    if not serve.status().proxies:
        raise InputError("This cluster's Ray Serve runs with no HTTP proxy. Start it with one.")
    if Address.of(running.host, 0).place[0] != host or port not in (0, running.port):
        raise InputError(
            f"This cluster's Ray Serve already listens on port {running.port} of {running.host}, "
            f"for all its applications. Give --host {running.host} --port {running.port}."
        )
    return int(running.port)


def _make_way(name: str) -> str:
    """Returns our route prefix."""
    others = serve.status().applications
    if (earlier := others.pop(name, None)) is not None:
        if earlier.deployments.keys() - {_DEPLOYMENT}:
            raise InputError(f"This cluster has an application called {name}. Give another --name.")
        progress.note(f"Replacing {name}, whose command has ended.")
        _delete(name)
    return f"/{name}" if others else "/"


def _delete(name: str) -> None:
    with suppress(TimeoutError):  # after a minute, though the deletion goes on
        serve.delete(name)
    while name in serve.status().applications:
        time.sleep(0.1)
