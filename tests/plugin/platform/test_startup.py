"""Choosing the device, refusals, and signals."""

import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.devices import DEVICES, REAL_CARD, needs_0_26, needs_standin
from tests.support.models import BASE, tiny
from tests.support.processes import Child, isolated
from tests.support.server import Server, run_vllm, until
from vllm_gaudi.errors import StartupError


def refusal(flags, env=None, device_type=DEVICES[0], command="serve", folder=None):
    """What a failing command prints from its first error on, and all that it prints."""
    with Child(device_type, run_vllm, *command.split(), folder or tiny("llama")[0], *flags.split(), env=env) as child:
        child.process.join(200)
        assert child.process.exitcode == 1
        assert "Loading weights" not in child.log
        return child.log.partition("ERROR")[2], child.log


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--enable-lora --fully-sharded-loras --specialize-active-lora", ["sharded LoRA", "--specialize-active-lora"]),
        ("--quantization torchao", ["checkpoint in FP8", "--quantization fp8"]),
        ("--runner pooling --enable-lora", ["LoRA for pooling"]),
        ("--mamba-block-size 16 --gdn-prefill-backend triton", ["--mamba-block-size", "--gdn-prefill-backend"]),
        ("--logits-processors mine:Mine --use-fp64-gumbel", ["logits processors", "float64 sampling noise"]),
        (
            "--speculative-config.method=ngram --speculative-config.num_speculative_tokens=2 "
            "--speculative-config.rejection_sample_method=block",
            ["rejection_sample_method"],
        ),
        ("--kv-transfer-config.kv_connector=ExampleConnector --kv-transfer-config.kv_role=kv_both", ["KV connectors"]),
    ],
)
def test_unsupported_features_are_refused_by_name(flags, named):
    line, _ = refusal(flags)
    assert all(name in line for name in ["vllm_gaudi does not support", *named])


@pytest.mark.slow  # vLLM inspects each new architecture in a process of its own
@pytest.mark.parametrize(
    ("kind", "architecture", "named"),
    [
        pytest.param("mamba", "MambaForCausalLM", "Mamba", marks=needs_0_26),
        ("bert", "HF_ColBERT", "late-interaction"),
        ("bloom", "BloomForCausalLM", "ALiBi"),
    ],
)
def test_unsupported_models_are_refused_by_name(tmp_path, kind, architecture, named):
    from transformers import AutoConfig

    AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    _, log = refusal("--skip-tokenizer-init", folder=str(tmp_path))
    assert re.search(f"vllm_gaudi does not support .*{named}", log)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "architecture", "config", "named"),
    [
        pytest.param(
            "jamba",
            "JambaForCausalLM",
            {"attn_layer_period": 2, "attn_layer_offset": 1},
            "MambaMixer layers",
            marks=needs_0_26,
        ),
        ("olmo_hybrid", "OlmoHybridForCausalLM", {"num_key_value_heads": 4}, "GatedDeltaNetAttention layers"),
        ("gemma3n_text", "Gemma3nForCausalLM", {"num_kv_shared_layers": 0}, "per-layer inputs"),
    ],
)
def test_other_kinds_of_layer_are_refused_by_name_before_any_weight_is_read(
    tmp_path, kind, architecture, config, named
):
    from transformers import AutoConfig

    config = {**BASE, "num_hidden_layers": 4, **config}
    AutoConfig.for_model(kind, architectures=[architecture], **config).save_pretrained(tmp_path)
    _, log = refusal("--skip-tokenizer-init", folder=str(tmp_path))
    assert re.search(f"vllm_gaudi does not support .*{named}", log), log[-3000:]


@pytest.mark.parametrize("env", [{"VLLM_SKIP_WARMUP": "perhaps"}, {"VLLM_BUCKETING_FROM_FILE": "/no/such/file"}])
def test_a_bad_setting_stops_vllm_serve_with_its_name(env):
    assert next(iter(env)) in refusal("", env)[0]


@needs_standin
@pytest.mark.parametrize(
    ("command", "flags", "env", "message"),
    [
        ("serve", "--device hpu", {"STANDIN_CARDS": "0"}, "finds no Gaudi card"),
        ("serve", "", {"STANDIN_CARDS": "0", "VLLM_GAUDI_DEVICE": ""}, "finds no Gaudi card"),
        ("bench latency --model", "--device=hpu", {"STANDIN_CARDS": "0"}, "finds no Gaudi card"),
        ("serve", "", {"PT_HPU_LAZY_MODE": "1"}, "in lazy mode before vLLM"),
    ],
)
def test_a_missing_card_never_falls_back_to_the_cpu(command, flags, env, message):
    assert message in refusal(flags, env, "hpu", command)[1]


@pytest.mark.skipif(REAL_CARD, reason="needs a machine without the bridge")
def test_a_missing_or_broken_bridge_says_what_to_do(tmp_path):
    def choose(device):
        script = "from vllm_gaudi.device.choose import *; print(choose_device(Settings(VLLM_GAUDI_DEVICE=%r)))"
        done = subprocess.run([sys.executable, "-c", script % device], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert "habana-torch-plugin, which is not installed" in choose("hpu")
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "habana_frameworks" / "torch.py").write_text("raise OSError('no libSynapse.so')")
    assert "does not load (OSError: no libSynapse.so)" in choose("auto")


def detection_and_version():
    import vllm.platforms

    from vllm_gaudi import register_platform
    from vllm_gaudi.plugin import compat

    with mock.patch("importlib.util.find_spec", return_value=None), mock.patch("sys.argv", ["vllm"]):
        assert register_platform()
        with mock.patch.dict(vllm.platforms.builtin_platform_plugins, cuda=lambda: "cuda"):
            assert register_platform() is None
            sys.argv += ["--device", "cpu"]
            assert register_platform()
    with mock.patch.object(compat, "VERSION", "0.30.0"), pytest.raises(StartupError, match="is tested with vLLM"):
        compat.require_tested_version()
    return True


def test_it_steps_aside_for_another_accelerator_and_refuses_an_untested_vllm():
    assert isolated(DEVICES[0], detection_and_version, env={"VLLM_GAUDI_DEVICE": ""})


def recipe_caches_and_cards(folder):
    from vllm import EngineArgs

    from vllm_gaudi.plugin.platform.environment import assign_card
    from vllm_gaudi.plugin.platform.recipe_cache import RECIPE_CACHE

    def cache(**options):
        EngineArgs(model=folder, **options).create_engine_config()
        return os.environ[RECIPE_CACHE]

    caches = [cache(dtype="float32"), cache(dtype="bfloat16"), cache(tensor_parallel_size=2), cache(dtype="float32")]
    os.environ["PT_HPU_WEIGHT_SHARING"] = "1"
    caches.append(cache(dtype="float32"))
    os.environ.update({RECIPE_CACHE: "/mine,true,1", "HABANA_VISIBLE_MODULES": "6,4"})
    assign_card(EngineArgs(model=folder).create_engine_config(), 0)
    assert "HLS_MODULE_ID" not in os.environ  # a lone worker takes whichever of them is free
    assert os.environ["FUSER_ENABLE_MULTI_THREADED_INVOCATIONS"] == "1"
    assign_card(EngineArgs(model=folder, tensor_parallel_size=2).create_engine_config(), 1)
    return caches, os.environ["VLLM_CACHE_ROOT"], cache(), os.environ["HLS_MODULE_ID"]


@needs_standin
def test_the_recipe_cache_is_on_and_keyed_and_ranks_get_their_cards():
    caches, root, users, module = isolated("hpu", recipe_caches_and_cards, tiny("llama")[0])
    assert all(cache.startswith(root) and ",false," in cache for cache in caches)
    assert (len(set(caches)), caches[3], users, module) == (4, caches[0], "/mine,true,1", "4")


@pytest.mark.parametrize("sign", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("loaded", [False, True], ids=["warming up", "under load"])
def test_a_signal_leaves_no_process_behind(sign, loaded):
    with Server(DEVICES[-1], "--enforce-eager" * loaded, env={"VLLM_SKIP_WARMUP": str(loaded)}, wait=loaded) as server:
        if loaded:
            body = {"prompt": [1], "max_tokens": 100, "n": 8, "ignore_eos": True, "stream": True}
            stream = server.http.send(server.http.build_request("POST", "/v1/completions", json=body), stream=True)
            assert next(lines := stream.iter_lines()), lines
        else:
            until(lambda: re.search("Measuring memory|Warming up", server.child.log))
        (os.killpg if sign == signal.SIGINT else os.kill)(server.child.process.pid, sign)  # Ctrl-C reaches the group
        assert server.exit_status() == (0 if loaded else 1)
        assert "Traceback" not in server.child.log
        assert "Warm-up done" not in server.child.log
