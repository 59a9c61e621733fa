"""Says what each byte that a server may take of a card is for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Accounts:
    """Its fields are those of the JSON. Those from the weights to the unused add up to what is allowed."""

    allowed_bytes: int = 0
    weights_bytes: int = 0
    state_bytes: int = 0  # of the rows, with state layers
    snapshot_bytes: int = 0
    runner_bytes: int = 0
    step_bytes: int = 0
    kv_cache_bytes: int = 0
    unused_bytes: int = 0  # below 0 if the cache's size was given, and takes more
    tower_bytes: int = 0  # among the weights
    host_bytes: int = 0  # that a KV connector takes of the host's memory, for each card

    def lines(self, on_cache: str, snapshots: int) -> list[str]:
        on_towers = f"of which towers take {gib(self.tower_bytes)}" if self.tower_bytes else ""
        entries = (
            ("Weights", self.weights_bytes, on_towers),
            ("State", self.state_bytes, "of the sequences, in state layers"),
            ("Snapshots", self.snapshot_bytes, f"{snapshots:,} of that state, for the prefix cache"),
            ("Runner", self.runner_bytes, "the sampler's state, and any adapters and cached images"),
            ("Largest step", self.step_bytes, ""),
            ("KV cache", self.kv_cache_bytes, on_cache),
            ("Unused", self.unused_bytes, "VLLM_GRAPH_RESERVED_MEM, or what the cache's size leaves"),
            ("Allowed", self.allowed_bytes, "by --gpu-memory-utilization, which is a share of the whole card"),
            ("On the host", self.host_bytes, "for the KV connector, for each card"),
        )
        return [f"  {name:<14}{gib(size):>11}  {remark}".rstrip() for name, size, remark in entries if size]


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
