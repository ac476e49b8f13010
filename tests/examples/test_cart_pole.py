import re
import sys

import pytest

from examples import cart_pole


@pytest.mark.slow
def test_the_policy_learns_to_balance(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cart_pole.py", "--updates", "20"])
    cart_pole.main()
    first, *_, last = map(float, re.findall(r"up for ([\d.]+)", capsys.readouterr().out))
    assert first < 50 < 100 < last
