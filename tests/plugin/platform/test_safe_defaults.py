"""What a server does when it is given no flag or variable for it."""

import ipaddress
import os

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER
from tests.support.processes import isolated
from tests.support.server import Server, run_vllm

KEY = {"Authorization": "Bearer secret"}


def run_with_no_interface_named(*arguments):
    del os.environ["GLOO_SOCKET_IFNAME"]
    run_vllm(*arguments)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_key_guards_every_route_and_nothing_listens_beyond_loopback(ranks):
    flags = f"--enforce-eager --api-key secret -tp {ranks}"
    server = Server(DEVICES[0], flags, env=EAGER["env"], command=run_with_no_interface_named)
    server.http.headers.update(KEY)
    with server:
        sockets = [each for process in server.child.family() for each in process.net_connections("tcp")]
        addresses = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses

        paths = server.http.get("/openapi.json").json()["paths"]
        assert "/invocations" in paths
        assert not [path for path in paths if "elastic" in path]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        wrong_key = {"Authorization": "Bearer guess"}
        open_paths = {
            path
            for method, path in (*routes, ("get", "/metrics"), ("get", "/openapi.json"), ("get", "/health/x"))
            if server.http.request(method, path, headers=wrong_key).status_code != 401
        }
        assert open_paths == {"/health", "/ping", "/metrics"}
        server.assert_well()


def settled(folder, variables):
    from vllm import EngineArgs, envs
    from vllm.usage.usage_lib import is_usage_stats_enabled

    del os.environ["VLLM_NO_USAGE_STATS"]  # no engine starts here, so nothing is reported either way
    os.environ.update(variables)
    EngineArgs(folder).create_engine_config()
    return is_usage_stats_enabled(), envs.VLLM_ENGINE_READY_TIMEOUT_S, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (False, 86400, 300)),
        ({"VLLM_SKIP_WARMUP": "1", "VLLM_NO_USAGE_STATS": "0"}, (True, 86400, 1800)),
        ({"VLLM_GAUDI_QUICK_WARMUP": "1", "VLLM_ENGINE_READY_TIMEOUT_S": "5"}, (False, 5, 1800)),
    ],
    ids=str,
)
def test_usage_is_not_reported_and_no_timeout_cuts_a_compile_short(variables, expected):
    assert isolated(DEVICES[0], settled, tiny("llama")[0], variables) == expected
