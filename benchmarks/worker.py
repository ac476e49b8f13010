"""One contestant in a process of its own, which answers pickled requests on its standard input."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from benchmarks.agreement import evidence
from benchmarks.jobs import Job, Run
from benchmarks.measure import megabytes, seconds, settle


class WorkerError(RuntimeError):
    """A contestant raised an exception, or its process died."""


class Worker:
    """The parent's end. `ask` calls a method of `Contestant`, and `answer` waits for its result."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env=os.environ | environment,
        )

    def ask(self, method: str, *arguments: Any) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `answer` reports the death
            pickle.dump((method, arguments), self.process.stdin, protocol=5)
            self.process.stdin.flush()

    def answer(self) -> Any:
        assert self.process.stdout is not None
        try:
            failure, result = pickle.load(self.process.stdout)
        except EOFError:
            raise WorkerError(f"its process ended with status {self.process.wait()}") from None
        if failure:
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


class Contestant:
    """The child's end."""

    run: Run

    def prepare(self, module: str, name: str, job: Job) -> tuple[list[float], float]:
        """Build the model and run two epochs: the values to compare, and the second's time."""
        vars(self).clear()  # The last job's memory must not count toward this one's.
        framework = importlib.import_module(f"benchmarks.frameworks.{module}")
        self.run = framework.prepare(job, name)
        self.get_megabytes = getattr(framework, "get_device_megabytes", megabytes)
        values = evidence(job, self.run(1))
        return values, seconds(lambda: values.extend(evidence(job, self.run(1))))

    def time(self, epochs: int) -> tuple[float, float]:
        """The seconds that an epoch takes, and the peak memory so far."""
        return seconds(lambda: self.run(epochs)) / epochs, self.get_megabytes()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a framework prints must stay out of the replies
    contestant = Contestant()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = "", getattr(contestant, method)(*arguments)
        except Exception as error:
            traceback.print_exc(limit=-4)
            reply = f"{type(error).__name__}: {error}".splitlines()[0], None
        settle()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
