def scenario():
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
    from vllm.v1.request import Request

    from vllm_gaudi.plugin.patches.engine import adapter_hashes
    from vllm_gaudi.plugin.patches.patch import install

    install(adapter_hashes)
    adapters = [None, *(LoRARequest("name", number, "path") for number in (1, 1, 2))]
    requests = [Request("id", [0] * 16, SamplingParams(), None, lora_request=adapter) for adapter in adapters]
    return [generate_block_hash_extra_keys(request, 0, 16, 0)[0] for request in requests]


def test_blocks_are_shared_only_under_one_id(in_vllm):
    base, first, same, other = in_vllm(scenario)
    assert base is None
    assert base != first == same != other
