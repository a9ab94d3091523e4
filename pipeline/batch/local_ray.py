"""Starts a Ray cluster that only this machine can reach, and that contacts no other."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

_ENVIRONMENT = {
    # Despite its name it holds on Linux too. Ray then binds to loopback, and not to the outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextlib.contextmanager
def confined_to_loopback() -> Iterator[dict[str, Any]]:
    """Yields options for `ray.init`. Ray has none for the rest, so a Ray that differs fails here."""
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        from ray._private import node, ray_constants

        # Even without a dashboard or usage statistics, the API server asks the clouds' metadata addresses
        # which of them it runs in. A job needs nothing of that server.
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            yield {
                "resources": {"TPU": 0}
            }  # it would ask Google's metadata address about a TPU that it finds
