"""A pipeline on a Ray cluster of two hosts. They are network namespaces, joined to each other and to nothing else."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.devices import LOOPBACK, ROOT
from tests.support.models import tiny
from tests.support.processes import end, session_members
from tests.support.server import BASE_FLAGS, prompt, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2"),
]
ADDRESSES = ("192.0.2.1", "192.0.2.2")
WIRE = "wire"
# Even with the dashboard off, Ray starts its process, which asks cloud metadata servers where it is running.
RAY = (
    "from unittest import mock; from ray.scripts.scripts import main\n"
    "with mock.patch('ray._private.node.Node.start_api_server'): main()"
)
ASK = (
    "import json, sys; from tests.support.server import Client, until\n"
    "client = Client(8000); until(client.healthy, 800)\n"
    "print(json.dumps([client.tokens(*job) for job in json.loads(sys.argv[1])]))"
)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Host:
    def __init__(self, name, address, scratch):
        self.name = name
        self.address = address
        self.log = scratch / f"{name}.log"
        self._started = []
        own = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": WIRE, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        settings = {"VLLM_GAUDI_DEVICE": "cpu", "VLLM_SKIP_WARMUP": "1", "RAY_ADDRESS": f"{ADDRESSES[0]}:6379"}
        self._env = {**os.environ, **LOOPBACK, **own, **settings, "PYTHONPATH": str(ROOT)}

    def start(self, *arguments, stdout=None):
        command = ["ip", "netns", "exec", self.name, sys.executable, *arguments]
        with self.log.open("a") as log:
            streams = {"stdout": stdout or log, "stderr": log}
            self._started.append(subprocess.Popen(command, cwd=ROOT, env=self._env, start_new_session=True, **streams))
        return self._started[-1]

    def start_ray(self, *flags):
        common = (f"--node-ip-address={self.address}", "--num-cpus=0", '--resources={"HPU": 1}', "--block")
        self.start("-c", RAY, "start", *common, f"--object-store-memory={100 << 20}", *flags)
        until(lambda: "Ray runtime started" in self.log.read_text())

    def power_off(self):
        for process in self._started:
            end(session_members(process.pid))
            process.wait()


@pytest.fixture
def hosts(tmp_path):
    both = [Host(f"vllm-gaudi-{os.getpid()}-{index}", address, tmp_path) for index, address in enumerate(ADDRESSES)]
    with contextlib.ExitStack() as afterwards:
        for host in both:
            ip("netns", "add", host.name)
            afterwards.callback(ip, "netns", "delete", host.name)
            afterwards.callback(host.power_off)
        ip("link", "add", WIRE, "netns", both[0].name, "type", "veth", "peer", "name", WIRE, "netns", both[1].name)
        for host in both:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", WIRE)
            ip("-n", host.name, "link", "set", WIRE, "up")
            ip("-n", host.name, "link", "set", "lo", "up")
        yield both


def test_two_hosts_answer_and_the_loss_of_one_ends_the_server(hosts):
    folder, judge = tiny("llama")
    head, other = hosts
    head.start_ray("--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats")
    other.start_ray(f"--address={head.address}:6379")
    flags = (
        f"{BASE_FLAGS} --host 127.0.0.1 --enforce-eager --pipeline-parallel-size 2 --distributed-executor-backend ray"
    )
    server = head.start("-m", "vllm.entrypoints.cli.main", "serve", folder, *flags.split())
    jobs = [(prompt(length), 10) for length in (1, 30, 200)]
    client = head.start("-c", ASK, json.dumps(jobs), stdout=subprocess.PIPE)
    until(lambda: client.poll() is not None or server.poll() is not None, 800)
    assert client.poll() == 0, head.log.read_text()[-4000:]
    for (tokens, count), output in zip(jobs, json.load(client.stdout), strict=True):
        judge.assert_greedy(tokens, output, count)

    ip("-n", other.name, "link", "set", WIRE, "down")  # first, so that no connection is closed in good order
    other.power_off()
    in_flight = head.start("-c", ASK.replace("until(client.healthy, 800)", ""), json.dumps(jobs))
    until(lambda: server.poll() is not None, 240)
    assert server.returncode == 1
    assert in_flight.wait() != 0
    assert "died unexpectedly" in head.log.read_text()
