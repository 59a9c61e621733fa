import ctypes
import os
import threading

import pytest

from vllm_gaudi.plugin.frontend.disposable import TaskFailed, run_disposably

MEMORY = 2**28


def test_the_result_comes_back_from_another_process():
    child, text = run_disposably(lambda: (os.getpid(), "a" * 2**20), 60, MEMORY)
    assert child != os.getpid()
    assert text == "a" * 2**20


@pytest.mark.parametrize(
    ("task", "seconds", "words"),
    [
        (lambda: int("x"), 60, "ValueError: invalid literal"),
        (lambda: ctypes.string_at(1), 60, "crashed"),
        (os.abort, 60, "crashed"),
        (lambda: len(bytearray(2 * MEMORY)), 60, "MemoryError"),
        (lambda: ctypes.PyDLL(None).sleep(30), 0.2, "more than 0.2 seconds"),  # holds the GIL, as native code may
    ],
)
def test_a_failure_ends_only_the_child(task, seconds, words):
    with pytest.raises(TaskFailed, match=words):
        run_disposably(task, seconds, MEMORY)


def test_the_child_holds_none_of_the_parents_files(tmp_path):
    with open(tmp_path / "file", "w") as file, pytest.raises(TaskFailed, match="Bad file descriptor"):
        run_disposably(lambda: os.fstat(file.fileno()), 60, MEMORY)


def test_a_child_that_inherits_a_held_lock_is_replaced(monkeypatch):
    lock = threading.Lock()
    lock.acquire()
    fork = os.fork

    def fork_and_release():
        if (child := fork()) and lock.locked():
            lock.release()
        return child

    monkeypatch.setattr(os, "fork", fork_and_release)
    assert run_disposably(lock.acquire, 2, MEMORY)
