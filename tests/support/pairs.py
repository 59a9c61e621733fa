"""A prefill server and a decode server, and a client that takes each request through both."""

import contextlib
import json

from tests.support.offline import EAGER
from tests.support.server import Client, Server, free_port

# As llm-d's router sends it.
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def nixl_server(
    device_type, flags="", model="llama", role="kv_both", policy="fail", port=None, env=None, wait=True, **extra
):
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": extra,
    }
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port or free_port()), **(env or {})}
    env |= EAGER["env"] if "--enforce-eager" in flags else {}
    flags += f" --kv-transfer-config {json.dumps(transfer, separators=(',', ':'))}"
    return Server(device_type, flags, model, env, wait)


@contextlib.contextmanager
def running(*servers):
    """They have all been started, so each must be ended even if the first fails."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.push(server.child)
        yield [stack.enter_context(server) for server in servers]


def lend(prefill, tokens, count=1, **options):
    """Gives what a router passes on to the decode server."""
    response = prefill.post(tokens, count, **options, kv_transfer_params=FOR_PREFILL)
    assert response.status_code == 200, response.text
    return response.json()["kv_transfer_params"]


class Routed(Client):
    def __init__(self, prefill, decode):
        vars(self).update(url=decode.url, judge=decode.judge, http=decode.http, prefill=prefill)

    def _body(self, tokens, count, options):
        shared = {name: options[name] for name in ("model", "cache_salt") if name in options}
        return super()._body(tokens, count, {**options, "kv_transfer_params": lend(self.prefill, tokens, **shared)})

    def wait_until_idle(self):
        super().wait_until_idle()
        self.prefill.wait_until_idle()
