"""Defines the CPU, which serves when there is no card."""

from torch.fx import GraphModule

from vllm_gaudi.device.base import Device, Graph
from vllm_gaudi.device.host import host_memory, keep_freed_memory
from vllm_gaudi.ops import Kernels
from vllm_gaudi.ops.cpu import FASTER


class Cpu(Device):
    type = "cpu"
    collectives = "gloo"
    compiles_per_shape = False
    fewest_rows = 2
    fewest_tokens = 32
    kernels = Kernels()

    def __init__(self) -> None:
        keep_freed_memory()

    def compile(self, module: GraphModule, example_inputs: list[object]) -> Graph:
        """Runs the traced ops one by one. Inductor would add minutes to a cold start."""
        for node in module.graph.nodes:
            if node.target in FASTER and not node.kwargs:
                node.target = FASTER[node.target]
        module.recompile()
        return module.forward

    def memory(self) -> tuple[int, int]:
        return host_memory()
