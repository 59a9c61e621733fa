"""What sparse attention reads in a decode step of a real model, counted in the ops that a planned card would run."""

from benchmarks.estimates import Server, planned
from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cli.load import Step
from vllm_gaudi.cli.plan.speed.estimate import estimate_step, launches_of

SERVER = Server("GLM-5-FP8", "gaudi3", "-tp 8 --max-model-len 32768 --max-num-seqs 32 --gpu-memory-utilization 0.97")
ROWS = 8


def decode(*histories: int) -> dict[str, float]:
    """The latents and the indexer's keys that are read for each row and layer, at each length."""
    (worker,) = planned(SERVER)
    layers = attention_layers(worker.model)
    figures: dict[str, float] = {}
    for history in histories:
        step = Step(ROWS, history)
        ops = [op for launch in launches_of(worker, step) for op in launch.ops if op.name == "index_select"]
        for place, name in enumerate(("latents", "index_keys")):
            cached = [layer.tensors()[place] for layer in layers]
            storages = {id(tensor.untyped_storage()) for tensor in cached}
            read_bytes = sum(read.size for op in ops for read in op.reads if read.storage in storages)
            figures[f"{name}_at_{history}"] = read_bytes / (ROWS * len(layers) * cached[0][0].nbytes)
        figures[f"estimated_ms_at_{history}"] = round(1e3 * estimate_step([worker], step).seconds(), 1)
    return figures
