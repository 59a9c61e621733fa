import pytest

from tests.support.soak import soak


def test_short_soak(server):
    assert len(soak(server, 150, seed=0)) == 5


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_long_soak(server):
    preempted, sent, memory = server.metric("vllm:num_preemptions_total"), [], []
    for seed in range(1, 6):
        sent.append(soak(server, 1000, seed))
        memory += server.ask_workers("memory_in_use")
    preempted = server.metric("vllm:num_preemptions_total") - preempted
    print(f"\n{dict(sum(sent[1:], sent[0]))}, {preempted:.0f} preemptions; after each thousand: {memory}")
    assert preempted > 0
    assert memory[-1]["requests"] <= 1  # the last one is released with the next step
    assert memory[-1]["device"] <= memory[0]["device"] + 2**16
    assert memory[-1]["host"] <= memory[0]["host"] * 1.02
