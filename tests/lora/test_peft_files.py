"""Folders as users really have them."""

import codecs
import json

import pytest
import torch
from safetensors.torch import save_file

from vllm_gaudi.lora.peft_files import AdapterError, read_saved

TENSORS = {f"base_model.model.q.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
CONFIG = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6}, indent=2)


@pytest.mark.parametrize(
    "config",
    [CONFIG.encode(), codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(), CONFIG.encode("utf-16")],
    ids=["plain", "from Notepad", "UTF-16"],
)
@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_each_form_reads_alike(tmp_path, config, save, suffix):
    (tmp_path / "adapter_config.json").write_bytes(config)
    save(TENSORS, tmp_path / f"adapter_model.{suffix}")
    saved = read_saved(tmp_path)
    assert (list(saved.matrices), saved.scale("q")) == (["q"], 1.5)


@pytest.mark.parametrize("key", ["bias", "peft_type", "modules_to_save", "init_lora_weights", "alpha_pattern"])
def test_null_means_the_default(tmp_path, key):
    (tmp_path / "adapter_config.json").write_text(json.dumps({**json.loads(CONFIG), key: None}))
    save_file(TENSORS, tmp_path / "adapter_model.safetensors")
    assert read_saved(tmp_path).scale("q") == 1.5


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        (CONFIG[:-1], TENSORS, "adapter_config.json cannot be read"),
        ("[1]", TENSORS, "adapter_config.json cannot be read"),
        ("{}", TENSORS, "lora_alpha"),
        ('{"lora_alpha": 1, "use_newer_kind": true}', TENSORS, "use_newer_kind"),
        ('{"lora_alpha": 1, "bias": "all"}', TENSORS, "biases"),
        (CONFIG, {}, "no weights"),
    ],
)
def test_anything_else_is_refused_with_its_cause(tmp_path, config, tensors, named):
    (tmp_path / "adapter_config.json").write_text(config)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match=named):
        read_saved(tmp_path)
