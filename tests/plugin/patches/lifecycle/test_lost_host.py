import threading

import pytest


def scenario():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    from vllm_gaudi.plugin.patches.lifecycle import lost_host
    from vllm_gaudi.plugin.patches.patch import install

    install(lost_host)
    writer = MessageQueue(n_reader=1, n_local_reader=0, connect_ip="127.0.0.1")
    reader = MessageQueue.create_from_handle(writer.export_handle(), rank=0)
    threading.Thread(target=writer.wait_until_ready).start()
    reader.wait_until_ready()
    writer.enqueue("an answer")
    answer = reader.dequeue(timeout=30)
    with pytest.raises(TimeoutError):
        reader.dequeue(timeout=0.1)
    threading.Timer(0.1, reader.shutdown).start()
    with pytest.raises(RuntimeError, match="has died"):
        reader.dequeue(timeout=30)
    return answer


def test_a_shutdown_wakes_a_reader_on_another_machine(in_vllm):
    assert in_vllm(scenario) == "an answer"
