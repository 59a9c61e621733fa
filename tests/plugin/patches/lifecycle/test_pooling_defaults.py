"""The stand-in's record shows whether the device is ever left waiting for the host."""

from itertools import groupby

from tests.support.devices import load_bridge, needs_standin
from tests.support.offline import EAGER
from tests.support.pooling import open_pooler, options_of, tiny_pooler
from tests.support.processes import isolated
from tests.support.server import prompt

STEPS = 6


def record_embedding(folder, **options):
    """The events of some steps of short texts, and the shapes that left the device."""
    from vllm import PoolingParams

    from vllm_gaudi.device.card import Card

    engine = open_pooler(folder, **options).llm_engine
    download = Card.download
    shapes = set()
    Card.download = lambda card, tensor: shapes.add(tuple(tensor.shape)) or download(card, tensor)
    for number in range(4 * (STEPS + 5)):
        engine.add_request(str(number), {"prompt_token_ids": prompt(40, number)}, PoolingParams(task="embed"))
    for _ in range(3):
        engine.step()
    with load_bridge()._compile.recording() as record:
        for _ in range(STEPS):
            engine.step()
    return "".join(event for event, _ in groupby(record.events.replace("E", ""))), shapes


@needs_standin
def test_no_wait_separates_two_steps_unless_the_delay_is_off_and_only_vectors_leave():
    folder, judge = tiny_pooler("bert")
    options = {**options_of("bert"), **EAGER}
    events, shapes = isolated("hpu", record_embedding, folder, **options)
    assert events == "UDw" * STEPS
    assert shapes == {(4, judge.model.config.hidden_size)}
    for how in ({"async_scheduling": False}, {"env": {**EAGER["env"], "VLLM_DELAYED_SAMPLING": "0"}}):
        events, _ = isolated("hpu", record_embedding, folder, **{**options, **how})
        assert events.count("S") == STEPS
