import queue
from types import SimpleNamespace


def scenario():
    from vllm.v1.engine.core import EngineCoreProc

    from vllm_gaudi.plugin.patches.engine import idle_warmup
    from vllm_gaudi.plugin.patches.patch import install

    original = EngineCoreProc._notify_idle_state_callbacks
    install(idle_warmup)
    assert EngineCoreProc._notify_idle_state_callbacks.__wrapped__ is original

    compiled = []

    def compile_one_of_five(method):
        compiled.append(method)
        if len(compiled) == 2:
            engine.input_queue.put("a request")
        return [(len(compiled) == 5, len(compiled))]

    def idle():
        """As the engine's loop does, until it has a request or would wait for one."""
        EngineCoreProc._notify_idle_state_callbacks(engine)
        while engine.input_queue.queue and engine.input_queue.queue[0] != "a request":
            EngineCoreProc._handle_client_request(engine, *engine.input_queue.get())
            EngineCoreProc._notify_idle_state_callbacks(engine)
        return len(compiled)

    engine = SimpleNamespace(
        _idle_state_callbacks=[],
        input_queue=queue.Queue(),
        output_queue=queue.Queue(),
        is_running=lambda: True,
        has_work=lambda: False,
        model_executor=SimpleNamespace(collective_rpc=compile_one_of_five, is_sleeping=False),
        scheduler=SimpleNamespace(requests={}, make_stats=lambda: SimpleNamespace()),
    )
    counts = [idle(), idle()]
    engine.scheduler.requests["paused"] = engine.input_queue.get()
    counts.append(idle())
    engine.scheduler.requests.clear()
    engine.model_executor.is_sleeping = True
    counts.append(idle())
    engine.model_executor.is_sleeping = False
    counts += [idle(), idle()]

    return counts, [outputs.scheduler_stats.cudagraph_stats for _, outputs in engine.output_queue.queue]


def test_shapes_are_compiled_only_while_no_request_is_present_and_each_is_reported(in_vllm):
    assert in_vllm(scenario) == ([2, 2, 2, 2, 5, 5], [1, 2, 3, 4, 5])
