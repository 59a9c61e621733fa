"""Starts a prefill server, a decode server and a router on this machine. Ctrl-C stops all three.

    python examples/prefill_and_decode.py MODEL --decode-cards 4 --device hpu

Other flags go to both servers.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import uvicorn
from router import make_router
from vllm.utils.network_utils import get_open_ports_list

HOST = "127.0.0.1"


@contextlib.contextmanager
def server(role: str, cards: range, ports: list[int], flags: list[str]) -> Iterator[subprocess.Popen]:
    port, side_channel = ports
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "recompute"}
    command = [Path(sys.executable).with_name("vllm"), "serve", *flags, f"--host={HOST}", f"--port={port}"]
    command += [f"--tensor-parallel-size={len(cards)}", f"--kv-transfer-config={json.dumps(transfer)}"]
    environment = {
        **os.environ,
        "HABANA_VISIBLE_MODULES": ",".join(map(str, cards)),
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel),
    }
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until_ready(process: subprocess.Popen, url: str) -> None:
    while process.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        time.sleep(1)
    sys.exit("A server could not start. Its log is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=8000, help="the router's")
    parser.add_argument("--prefill-cards", type=int, default=1)
    parser.add_argument("--decode-cards", type=int, default=1)
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    cards = range(options.prefill_cards + options.decode_cards)
    ports = get_open_ports_list(4)
    prefill_url = f"http://{HOST}:{ports[0]}"
    decode_url = f"http://{HOST}:{ports[2]}"
    with (
        server("kv_producer", cards[: options.prefill_cards], ports[:2], flags) as prefill,
        server("kv_consumer", cards[options.prefill_cards :], ports[2:], flags) as decode,
    ):
        wait_until_ready(prefill, prefill_url)
        wait_until_ready(decode, decode_url)
        uvicorn.run(make_router(prefill_url, decode_url), host=HOST, port=options.port)


if __name__ == "__main__":
    main()
