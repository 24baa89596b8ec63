"""A Ray cluster that listens on loopback alone and contacts nothing. Run, this file is a node.

Left to itself, Ray finds its address by connecting a socket to a public DNS server, asks cloud
metadata servers what it runs on, and reports its use. `VARIABLES` and `_node` turn each off.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TIMEOUT = 300  # turns a hang into a failure
VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: 127.0.0.1 is this node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # it would ask a Prometheus on localhost
    "RAY_AUTH_MODE": "disabled",
    "no_proxy": "127.0.0.1,localhost",
}
_SYSTEM = {
    "preload_python_modules": ["ray_loopback"],
    "memory_monitor_refresh_ms": 0,  # it would kill workers when other programs fill the machine
    "health_check_period_ms": 500,  # finds a dead node sooner, and gives a slow one as long
    # The rest saves CPU time.
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "task_events_report_interval_ms": 0,
}


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (found := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.05)
    return found


class Node:
    def __init__(self, process, cpus, temp):
        self.process, self.cpus, self.temp = process, cpus, temp

    def processes(self, title=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.status() != "zombie" and title in " ".join(process.cmdline()):
                    found.append(process)
        return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    """A head with no CPUs, where the driver is, and other nodes, which cannot open `hidden`."""

    def __init__(self, folder, hidden):
        self.cache, self._folder, self.nodes = folder / "cache", folder, []
        self._hidden = hidden

    def start(self):
        self.address = self._add(0)

    @property
    def cpus(self):
        return sum(node.cpus for node in self.nodes)

    def grow(self, cpus):
        """To at least that many, with one more node."""
        if cpus > self.cpus:
            far = {"TEST_HIDDEN_FOLDER": str(self._hidden), "MODELKILN_CACHE": str(self.cache)}
            self._add(cpus - self.cpus, self.address, **far)

    def lose(self, node):
        """With no warning, as in a power cut."""
        kill([node.process, *node.processes()])
        node.process.communicate()
        self.nodes.remove(node)

    def processes(self, title=""):
        return [process for node in self.nodes for process in node.processes(title)]

    def sockets(self):
        """Both ends of every internet socket that the cluster has."""
        found = set()
        for process in self.processes():
            with suppress(psutil.Error):
                ends = (end for one in process.net_connections() for end in (one.laddr, one.raddr))
                found |= {end.ip.removeprefix("::ffff:") for end in ends if end}
        return found

    def stop(self):
        while self.nodes:
            self.lose(self.nodes[-1])

    def _add(self, cpus, address=None, **variables):
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        variables["TMPDIR"] = temp = tempfile.mkdtemp(dir=self._folder)
        settings = json.dumps([cpus, address, str(self._folder)])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        node = subprocess.Popen(
            [sys.executable, __file__, settings], env=os.environ | variables, cwd="/", **pipes
        )
        self.nodes.append(Node(node, cpus, Path(temp)))
        address = node.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), f"The node started at {address!r}."
        return address


@contextmanager
def running(folder, hidden):
    assert VARIABLES.items() <= os.environ.items()
    cluster = Cluster(folder, hidden)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def _node(cpus, address, folder):
    """Runs until its stdin is closed, so that it cannot outlive the tests."""
    from ray._private import node, parameter, utils

    # Even with the dashboard and usage statistics off, this process asks the metadata servers.
    node.Node.start_api_server = lambda *_, **__: None
    # As if Ray had been installed without its extras: the node's agent then serves nothing.
    utils.get_dashboard_dependency_error = ImportError
    settings = parameter.RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=address,
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},  # on finding one, Ray asks a metadata server for its type
        memory=1 << 30,
        object_store_memory=200 << 20,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        temp_dir=folder,
        _system_config=None if address else _SYSTEM,
    )
    print(node.Node(settings, head=address is None).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _node(*json.loads(sys.argv[1]))
