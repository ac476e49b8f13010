"""Ranks agree on Ctrl-C and on refusing a checkpoint. The module is also their program."""

import pickle
import signal
import sys
from pathlib import Path

import pytest

import deeplayer as dl
from deeplayer.checkpoints import file
from tests.training.parts import bits, examples, fit, network

X, Y = examples(200)


def run_rank(world, path):
    class Interrupt(dl.Callback):
        def on_step(self, run):
            if (run.rank, run.step) == (1, 20):
                signal.raise_signal(signal.SIGINT)

    def train(model, checkpoint, labels=Y, **options):
        shard = dl.Batches(X[world.rank :: 2], labels[world.rank :: 2], size=2)
        history = fit(model, shard, epochs=1, checkpoint=checkpoint, communicator=world, **options)
        return history, bits(model)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(network(), path, callbacks=[Interrupt()])
    saved_step_count = int(file.read(path)[1]["optimizer:updates"])
    resumed = train(model := network(), path)
    with pytest.raises(dl.CheckpointError, match="already finished"):
        train(model, path)
    with pytest.raises(dl.CheckpointError, match="the data differs"):
        train(network(), path, labels=1 - Y if world.rank else Y)
    return saved_step_count, resumed == train(network(), None)


@pytest.mark.mpi
def test_ranks_save_on_ctrl_c_and_refuse_together(tmp_path):
    from tests.training.test_parallel import launch, results

    run = launch(2, "run", tmp_path, program=sys.modules[__name__])
    assert results(run, tmp_path, 2) == [(33, True)] * 2


if __name__ == "__main__":
    from mpi4py import MPI

    directory, world = Path(sys.argv[2]), MPI.COMM_WORLD
    result = run_rank(world, directory / sys.argv[1])
    (directory / f"rank{world.rank}").write_bytes(pickle.dumps(result))
