"""What training shows: in a log, a terminal and a notebook, and as a plot."""

import io
import re
import sys

import pytest

import deeplayer as dl
from deeplayer.training import progress
from tests.training.parts import examples, fit, network

LINE = r"epoch \d/2  loss [\d.]+  validation loss [\d.]+  accuracy [\d.]+%  [\d.]+ s"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_a_line_an_epoch_and_quiet_is_quiet(capsys):
    fit(network(), validation=examples())
    assert capsys.readouterr() == ("", "")
    history = fit(network(), validation=examples(), progress=True)
    out, log = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"({LINE}\n){{2}}", log)
    assert f"2/2  loss {history.loss[1]:.4g}" in log


def test_a_log_hears_of_a_long_epoch_and_of_a_resumption(capsys, monkeypatch, tmp_path):
    fit(network(), epochs=1, checkpoint=tmp_path / "run")
    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    fit(network(), progress=True, checkpoint=tmp_path / "run")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "resuming from the checkpoint, after epoch 1, step 5"
    assert lines[1].startswith("epoch 2/2  22%  loss")


@pytest.mark.parametrize("place", ["terminal", "notebook"])
@pytest.mark.parametrize("data", [examples(), [dl.Batches(*examples(), size=5)]])
def test_a_bar_leaves_only_the_lines_behind(monkeypatch, place, data):
    screen = Terminal() if place == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stderr", screen)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    fit(network(), *data, validation=examples(), progress=True)
    assert "examples/s" in screen.getvalue()
    left = [line.rpartition("\r")[2] for line in screen.getvalue().split("\n")]
    assert re.fullmatch(f"({LINE}\n){{2}}", "\n".join(left))


def test_a_history_plots_its_curves():
    import matplotlib

    matplotlib.use("agg")
    history = fit(network(), validation=examples())
    curves = {
        line.get_label(): list(line.get_ydata())
        for axes in history.plot().axes
        for line in axes.lines
    }
    assert curves == {
        "training loss": history.loss,
        "validation loss": history.validation_loss,
        "validation accuracy": history.validation_accuracy,
    }
