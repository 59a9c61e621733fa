from types import SimpleNamespace

from vllm_gaudi.runner import progress_log


def test_a_line_with_an_estimate_comes_every_ten_seconds(monkeypatch):
    clock = SimpleNamespace(now=0)
    lines = []
    monkeypatch.setattr(progress_log, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(progress_log, "logger", SimpleNamespace(info=lambda text, *values: lines.append(text % values)))
    progress = progress_log.ProgressLog("Work", 9)
    for _ in range(9):
        clock.now += 4
        progress.advance()
    assert lines == ["Work: 9 steps.", "Work: 3 of 9 steps, about 24 s left.", "Work: 6 of 9 steps, about 12 s left."]
