"""The random stream under other threads and in child processes."""

import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest

import deeplayer as dl

WORKERS = """
import multiprocessing, sys
import deeplayer as dl

dl.seed(7)  # A spawned worker runs this line too.

def draw(queue):
    queue.put(dl.generator().random())

def run_workers(context):
    queue = context.SimpleQueue()
    for _ in range(2):
        worker = context.Process(target=draw, args=(queue,))
        worker.start()
        worker.join()
        print(queue.get())

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    run_workers(context)
    print(dl.generator().random())
    dl.seed(7)
    run_workers(context)
"""


@pytest.mark.parametrize(
    "method",
    [
        method if method == "fork" else pytest.param(method, marks=pytest.mark.slow)
        for method in multiprocessing.get_all_start_methods()
    ],
)
def test_workers_draw_different_numbers_that_follow_the_seed(method, tmp_path):
    script = tmp_path / "workers.py"
    script.write_text(WORKERS)
    output = subprocess.check_output([sys.executable, script, method], text=True)
    first, second, parent, *repeated = map(float, output.split())
    assert len({first, second, parent}) == 3
    assert repeated == [first, second]
    dl.seed(7)
    assert parent == dl.generator().random()


class DrawsInAnotherThread(dl.PreservingFunction):
    def __init__(self):
        self.numbers = []

    def draw(self):
        self.numbers.append(dl.generator().random())
        for _ in self.numbers:
            dl.kernels.next_key()

    def inspectable_apply(self, x):
        thread = threading.Thread(target=self.draw)
        thread.start()
        thread.join()
        return x, None

    def backprop(self, x, aux, gradient):
        return gradient


kernel_dropout = dl.Lambda(lambda x: dl.kernels.dropout(x, 0.5), lambda x, gradient: gradient)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_recomputed_mask_ignores_another_thread(depth):
    other, x = DrawsInAnotherThread(), np.ones((4, 50))
    model = other >> dl.Dropout(0.5)
    with dl.training():
        model(x)  # Its plan for the shared stream must not serve the private one.
        for _ in range(depth):
            model = dl.Checkpointed(model)
        y, aux = model.inspectable_apply(x)
        np.testing.assert_array_equal(model.backprop(x, aux, x), y)
    assert len(set(other.numbers)) == len(other.numbers) > 2


def test_a_kernel_that_draws_is_recomputed_with_the_same_key():
    x = np.ones((4, 50))
    kernel_dropout(x)
    model = dl.Checkpointed(kernel_dropout >> dl.ReLU())
    y, aux = model.inspectable_apply(x)
    np.testing.assert_array_equal(model.backprop(x, aux, x), y > 0)


def test_a_recomputation_with_other_numbers_is_refused(rng):
    noise = dl.Lambda(lambda x: x * rng.random(x.shape), lambda x, gradient: gradient)
    model, x = dl.Checkpointed(noise), np.ones((4, 5))
    with pytest.raises(dl.LayerError, match=r"dl\.generator"):
        model.backprop(x, model.aux_data(x), x)


def test_summary_does_not_rewind_another_thread_s_draws():
    numbers = []

    class Shared(DrawsInAnotherThread):
        def draw(self):
            numbers.append(dl.generator().random())

    dl.summary(Shared() >> dl.Tanh(), np.ones((1, 2)))
    assert dl.generator().random() not in numbers
