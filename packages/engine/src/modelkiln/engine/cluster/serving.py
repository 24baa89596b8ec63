"""`serve --ray`: what the command does on the cluster, from joining it to leaving it."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from modelkiln.engine.cluster.connection import connected
from modelkiln.engine.server.settings import Settings
from modelkiln.engine.speculation.choice import check_speculation


def serve_on_ray(
    settings: Settings,
    address: str,
    replicas: int,
    host: str,
    port: int,
    ready: Callable[[str], None],
) -> None:
    """Until a signal. `ready` gets the URL once every replica takes requests."""
    check_speculation(settings.speculation, settings.tree_size)
    stdout = sys.stdout
    with connected(address, "serve"):
        from modelkiln.engine.cluster.deployment import deployed
        from modelkiln.engine.cluster.supervision import Supervisor

        with deployed(settings, replicas, host, port) as (name, handle, url):
            supervisor = Supervisor(name, handle, settings)
            with redirect_stdout(stdout):
                ready(url)
            supervisor.run()
