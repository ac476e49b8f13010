"""Runs one job for deeplayer and its peers, in separate processes taken in turn."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.agreement import gap, tolerance
from benchmarks.jobs import Job
from benchmarks.worker import Worker, WorkerError

US = "deeplayer"
PEERS = ("pytorch", "compile", "jax", "sklearn")

# XLA's flag holds the code that it generates; libraries that it calls may still choose AVX-512.
AVX2 = {
    "DEEPLAYER_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
# Inductor's pool of compiling processes would start up while somebody else is being timed.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def contestants(job: Job, peers: Sequence[str]) -> dict[str, str]:
    """The name and the module of each way to run the job, ours last."""
    on_arrays = not (job.is_rbm or job.is_text)
    # Convolutions are far slower under scan than in a jitted step (five times on lenet, seconds a
    # step on vgg), so scan is tried only on the smallest, where Python's share could outweigh that.
    on_images = len(job.workload.shape) == 3
    scans = job.interface == "fit" and not (on_images and job.flops > 5e7)
    candidates = [
        ("pytorch", "pytorch", "with_torch", not job.is_derived),
        ("pytorch", "pytorch channels-last", "with_torch", on_images),
        ("compile", "torch.compile", "with_torch", on_arrays and not job.is_derived),
        ("jax", "jax step", "with_jax", on_arrays),
        ("jax", "jax scan", "with_jax", on_arrays and scans),
        ("sklearn", "scikit-learn", "with_sklearn", job.is_rbm),
    ]
    chosen = {name: module for peer, name, module, able in candidates if able and peer in peers}
    return chosen | {US: "ours"}


@dataclass
class Entry:
    """How one contestant did."""

    name: str
    rounds: list[float] = field(default_factory=list)  # microseconds a step
    evidence: list[float] = field(default_factory=list)
    gap: float | None = None  # from the first peer's evidence; None when not compared
    second_epoch: float = 0.0  # seconds, taken beside the others: only a first guess
    megabytes: float = 0.0
    failure: str = ""

    @property
    def microseconds(self) -> float:
        return statistics.median(self.rounds)

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.failure = str(error)


@dataclass
class Result:
    job: Job
    entries: list[Entry]

    @property
    def ours(self) -> Entry:
        return self.entries[-1]

    @property
    def fastest_peer(self) -> Entry | None:
        peers = [entry for entry in self.entries[:-1] if not entry.failure]
        return min(peers, key=lambda entry: entry.microseconds, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        if self.ours.failure or self.fastest_peer is None:
            return None
        return self.fastest_peer.microseconds / self.ours.microseconds

    @property
    def problems(self) -> list[str]:
        """Why the ratio does not count."""
        return [
            f"{entry.name} failed: {entry.failure}"
            if entry.failure
            else f"{entry.name} DISAGREES by {entry.gap:.1e}"
            for entry in self.entries
            if entry.failure or (entry.gap is not None and not entry.gap <= tolerance(self.job))
        ]


class Track:
    """Keeps one process for each contestant, from its first race until `close`."""

    def __init__(self, seconds: float, rounds: int, avx2: bool = False) -> None:
        self.seconds, self.rounds = seconds, rounds
        self.environment = _ENVIRONMENT | (AVX2 if avx2 else {})
        self.workers: dict[str, Worker] = {}

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def race(self, job: Job, peers: Sequence[str]) -> Result:
        return self.race_among(job, contestants(job, peers))

    def race_among(self, job: Job, modules: dict[str, str]) -> Result:
        """`modules` gives each contestant's module in `frameworks`, ours last."""
        return self.time_entries(job, self.prepare_entries(job, modules))

    def time_entries(self, job: Job, entries: list[Entry]) -> Result:
        share = self.seconds / self.rounds
        epochs = {entry.name: self._epochs_in(share, entry) for entry in entries}
        for _ in range(self.rounds):
            for entry in entries:
                best = min((min(peer.rounds) for peer in entries[:-1] if peer.rounds), default=0)
                if entry.name != US and entry.rounds and min(entry.rounds) > 3 * best:
                    continue  # more rounds will not make it the fastest peer
                if epoch := self._time(entry, epochs[entry.name]):
                    entry.rounds.append(1e6 * epoch / job.workload.steps)
        return Result(job, entries)

    def _time(self, entry: Entry, epochs: int) -> float | None:
        """The seconds that one epoch takes, or None for a contestant that has failed."""
        if not entry.failure:
            with entry.noting_failure():
                self.workers[entry.name].ask("time", epochs)
                epoch, entry.megabytes = self.workers[entry.name].answer()
                return float(epoch)
        return None

    def _epochs_in(self, seconds: float, entry: Entry) -> int:
        """How many epochs fill `seconds`. Trials grow, since each call has a cost of its own."""
        epochs, epoch = 1, entry.second_epoch
        while epoch and epochs * epoch < seconds / 8:
            epochs = round(seconds / 4 / epoch)
            epoch = self._time(entry, epochs) or 0.0
        return max(1, round(seconds / epoch)) if epoch else 1

    def prepare_entries(self, job: Job, modules: dict[str, str]) -> list[Entry]:
        for name in modules:
            if name not in self.workers or self.workers[name].process.poll() is not None:
                self.workers[name] = Worker(self.environment)
        for name, module in modules.items():  # imports and compilation overlap: none is timed
            self.workers[name].ask("prepare", module, name, job)
        entries = [Entry(name) for name in modules]
        for entry in entries:
            with entry.noting_failure():
                entry.evidence, entry.second_epoch = self.workers[entry.name].answer()
        # Persistent chains learn other weights than CD-1, so scikit-learn is only timed.
        comparable = [entry for entry in entries if entry.evidence and entry.name != "scikit-learn"]
        for entry in comparable[1:]:
            entry.gap = gap(entry.evidence, comparable[0].evidence)
        return entries
