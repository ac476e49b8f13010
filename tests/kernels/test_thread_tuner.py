"""The thread limit follows the measured times. The clock is simulated."""

import pytest

from deeplayer.compiler.cpu import thread_tuner


class Machine:
    def __init__(self, monkeypatch, most):
        self.now = 0.0
        monkeypatch.setattr(thread_tuner, "perf_counter", lambda: self.now)
        self.tuner = thread_tuner.ThreadTuner(self.enter, most)

    def enter(self, arrays, arena, repeats, limit):
        self.now += repeats * self.seconds[limit]
        self.run_count += repeats
        return 0

    def measure_slowdown(self, seconds, duration):
        """The time taken, over that of the best limit in `seconds`."""
        self.seconds, self.run_count, started = seconds, 0, self.now
        repeats = round(duration / min(seconds.values()))
        assert self.tuner.run((), None, repeats, 1) == 0
        assert self.run_count == repeats
        return (self.now - started) / (repeats * min(seconds.values()))


@pytest.mark.parametrize("best", [1, 2, 8, 16])
@pytest.mark.parametrize("scale", [1e-5, 1e-3, 0.1])
def test_it_finds_the_best_limit_and_trials_cost_little(monkeypatch, best, scale):
    machine = Machine(monkeypatch, 16)
    seconds = {limit: scale * (limit / best + best / limit) for limit in (1, 2, 4, 8, 16)}
    machine.measure_slowdown(seconds, max(3, 600 * scale))
    assert machine.measure_slowdown(seconds, max(10, 2000 * scale)) < 1.01


def test_it_follows_a_busy_process_that_starts_and_stops(monkeypatch):
    machine, idle, busy = Machine(monkeypatch, 2), {1: 2e-4, 2: 1e-4}, {1: 2e-4, 2: 5e-4}
    for seconds in (idle, busy, idle):
        machine.measure_slowdown(seconds, 4)
        assert machine.measure_slowdown(seconds, 4) < 1.02
