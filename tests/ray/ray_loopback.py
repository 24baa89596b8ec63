"""Imported by each worker of the tests' cluster before it takes any work."""

import os
import sys

from ray._common import tls_utils

# A Serve replica binds a gRPC port on every interface, and has no setting for that.
_add_port = tls_utils.add_port_to_grpc_server
tls_utils.add_port_to_grpc_server = lambda server, address: _add_port(
    server, address.replace("[::]", "127.0.0.1")
)


def _hide(event, arguments):
    if event == "open" and str(arguments[0]).startswith(HIDDEN):
        raise FileNotFoundError(2, "This node does not share the driver's disk", arguments[0])


if HIDDEN := os.environ.get("TEST_HIDDEN_FOLDER"):
    sys.addaudithook(_hide)
