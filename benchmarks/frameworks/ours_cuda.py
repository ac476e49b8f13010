"""deeplayer on the GPU, through `fit` or `pretrain`, with the data there beforehand.

Each call of `fit` traces its step, which takes longer than many epochs do on a GPU. So one call
runs in a thread for the whole job, and pauses after each epoch that was asked for.
"""

import weakref
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any

import deeplayer as dl
from benchmarks.frameworks import ours
from benchmarks.jobs import Job, Run
from deeplayer.backend.devices import cupy


def prepare(job: Job, contestant: str = "deeplayer") -> Run:
    dl.allow_tf32(job.precision == "tf32")
    dl.allow_bfloat16(job.precision == "bfloat16")
    model = dl.to(ours.load(job), device="cuda")
    x = dl.Ragged.from_lists(job.x) if job.is_text else job.x
    job = job._replace(x=dl.to_device(x, "cuda"), y=dl.to_device(job.y, "cuda"))
    if job.is_rbm:
        pretrain = ours.pretrain(model, job)
        return lambda epochs: dl.to_device(pretrain(epochs), "cpu")

    pacer = _Pacer()
    thread = Thread(
        target=pacer.run_fit, args=[ours.fit(model, job, callbacks=[pacer])], daemon=True
    )

    def train(epochs: int) -> list[float]:
        reply: Future[list[float]] = Future()
        pacer.requests.put((epochs, reply))
        return reply.result()

    def stop_fit() -> None:
        pacer.requests.put((0, Future()))
        thread.join()

    thread.start()
    weakref.finalize(train, stop_fit)
    return train


def get_device_megabytes() -> float:
    """A step allocates nothing, so what is in use between epochs is the peak."""
    return float(cupy().get_default_memory_pool().used_bytes() / 1e6)


class _Pacer(dl.Callback):
    """Serves requests for so many epochs' losses. A request for none ends the run."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[int, Future[list[float]]]] = SimpleQueue()
        self._losses: list[float] = []

    def run_fit(self, fit: Run) -> None:
        self._count, self._reply = self.requests.get()
        try:
            fit(10**6 if self._count else 0)
        except Exception as error:
            self._reply.set_exception(error)

    def on_epoch(self, run: Any) -> None:
        self._losses.append(run.history.loss[-1])
        if len(self._losses) == self._count:
            self._reply.set_result(self._losses)
            self._losses, (self._count, self._reply) = [], self.requests.get()
            if not self._count:
                run.stop()
