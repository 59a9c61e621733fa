"""What can be tested of `deploy/` without a container engine or a cluster, and installing into an empty environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.support.devices import DEVICES, ROOT, STANDIN
from tests.support.models import tiny
from tests.support.processes import end, isolated, session_members
from tests.support.server import BASE_FLAGS, Client, free_port, until

DOCUMENTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())}
POD = DOCUMENTS["Deployment"]["spec"]["template"]["spec"]
LLM_D = list(yaml.safe_load_all((ROOT / "deploy" / "llm-d.yaml").read_text()))
UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("document", [*DOCUMENTS.values(), *LLM_D], ids=lambda document: document["kind"])
def test_the_manifests_fit_the_schema_of_kubernetes(document):
    import kubernetes_validate

    kubernetes_validate.validate(document, "1.33", strict=True)


def parse(flags):
    import importlib

    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_gaudi.plugin.compat import vllm_version

    args = (
        importlib.import_module(vllm_version.serve_flags_module)
        .make_arg_parser(FlexibleArgumentParser())
        .parse_args(flags)
    )
    return args.port, args.tensor_parallel_size, args.shutdown_timeout


def test_the_pods_flags_are_vllms_and_agree_with_its_port_cards_and_grace():
    (container,) = POD["containers"]
    port, ranks, timeout = isolated(DEVICES[-1], parse, container["args"])
    assert port == container["ports"][0]["containerPort"]
    assert ranks == container["resources"]["limits"]["habana.ai/gaudi"]
    assert (
        0
        < timeout
        < POD["terminationGracePeriodSeconds"] - int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    )


def test_the_flags_for_llm_d_agree_with_the_ports_and_cards():
    for deployment in LLM_D[:2]:
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        port, ranks, _ = isolated(DEVICES[-1], parse, container["args"])
        assert port == container["ports"][0]["containerPort"]
        assert ranks == container["resources"]["limits"]["habana.ai/gaudi"]
    assert f"--vllm-port={port}" in deployment["spec"]["template"]["spec"]["initContainers"][0]["args"]


def test_the_pod_has_a_key_from_a_secret_and_the_images_user_who_is_not_root():
    (container,) = POD["containers"]
    secrets = {variable["name"]: variable["valueFrom"]["secretKeyRef"] for variable in container["env"]}
    assert not secrets["VLLM_API_KEY"].get("optional")
    assert secrets["HF_TOKEN"]["optional"]
    manual = (ROOT / "docs" / "production.md").read_text()
    assert "secret generic {name} --from-literal={key}=".format(**secrets["VLLM_API_KEY"]) in manual

    owner = POD["securityContext"]
    assert owner["runAsUser"] > 0
    assert f"\nUSER {owner['runAsUser']}:{owner['fsGroup']}\n" in (ROOT / "deploy" / "Dockerfile").read_text()


def test_the_pod_asks_for_what_a_card_needs():
    resources = POD["containers"][0]["resources"]
    assert (POD["hostIPC"], POD["runtimeClassName"]) == (True, "habana")
    assert "hugepages-2Mi" in resources["limits"]
    assert "memory" in resources["requests"]


@pytest.mark.slow
def test_an_environment_is_made_by_a_python_without_ensurepip_even_after_a_failure(tmp_path):
    python = tmp_path / "python" / "bin" / "python3"
    python.parent.mkdir(parents=True)
    shutil.copy(Path(sys.executable).resolve(), python)
    library = Path(sysconfig.get_path("stdlib"))
    own_library = python.parents[1] / "lib" / library.name
    own_library.mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name != "ensurepip":
            (own_library / entry.name).symlink_to(entry)

    venv = tmp_path / "venv"
    assert subprocess.run([python, "-m", "venv", venv], capture_output=True).returncode == 1
    subprocess.run([ROOT / "locks" / "environment.sh", venv, python, "0.36.0"], check=True)
    assert subprocess.run([venv / "bin" / "uv", "--version"]).returncode == 0


def test_a_missing_vllm_is_one_line_that_says_what_to_do():
    script = "import sys; sys.modules['vllm'] = None; from vllm_gaudi.cli.main import main; sys.exit(main(['check']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert "make install" in line and "vllm-gaudi[vllm]" in line


def assert_serves(vllm, scratch, *flags, **env):
    folder, judge = tiny("llama")
    client = Client(port := free_port(), judge)
    command = [vllm, "serve", *flags, folder, "--host", "127.0.0.1", "--port", str(port), *BASE_FLAGS.split()]
    log = scratch / "log"
    with log.open("w") as file:
        env = {**os.environ, "PYTHONPATH": "", "VLLM_CACHE_ROOT": str(scratch), **env}
        process = subprocess.Popen(command, cwd=scratch, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        until(lambda: client.healthy() or process.poll() is not None, 800)
        assert client.healthy(), log.read_text()[-4000:]
        client.assert_well()
    finally:
        end(session_members(process.pid))
        process.wait()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_extra_gives_a_server_in_an_empty_environment(tmp_path):
    """It installs the last commit."""
    venv = tmp_path / "venv"
    subprocess.run([UV, "venv", "--python", sys.executable, venv], check=True)
    subprocess.run(
        [UV, "pip", "install", "--python", venv, f"vllm-gaudi[vllm] @ git+file://localhost{ROOT}"], check=True
    )
    assert_serves(venv / "bin" / "vllm", tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_dockerfiles_install_steps_use_the_images_torch(tmp_path):
    """An environment with our torch and the stand-in takes the image's place."""
    import torch

    image = tmp_path / "image"
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
    env = {**os.environ, "PYTHONPATH": "", "PYTHON": str(image / "bin" / "python")}
    refused = subprocess.run([clone / "deploy" / "install.sh"], env=env, capture_output=True, text=True)
    assert refused.returncode == 1 and "no habana-torch-plugin" in refused.stderr

    (site,) = image.glob("lib/*/site-packages")
    for entry in (*Path(torch.__file__).parents[1].iterdir(), *STANDIN.iterdir()):
        if entry.name.startswith(("torch", "functorch", "triton", "nvidia", "cuda", "habana")):
            (site / entry.name).symlink_to(entry)
    subprocess.run([clone / "deploy" / "install.sh"], env=env, check=True)
    assert not list(clone.glob(".venv/lib/*/site-packages/torch"))
    assert_serves(
        clone / ".venv" / "bin" / "vllm", tmp_path, "--device", "hpu", "--enforce-eager", VLLM_SKIP_WARMUP="1"
    )
