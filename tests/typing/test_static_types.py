"""Both checkers see the installed package from a project of a user's, as users do."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("user_program.py")
LINES = PROGRAM.read_text(encoding="utf-8").splitlines()
REJECTED = {number for number, line in enumerate(LINES, 1) if line.endswith("# rejected")}


@pytest.fixture
def run(tmp_path):
    shutil.copy(PROGRAM, tmp_path)

    def run(*arguments):
        command = [sys.executable, "-m", *arguments, PROGRAM.name]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    return run


def test_the_program_runs():
    assert len(runpy.run_path(str(PROGRAM))["deep"]) == 6


@pytest.mark.slow
def test_mypy_rejects_the_marked_lines_only(run, cache):
    report = run("mypy", "--strict", "--cache-dir", str(cache.mkdir("mypy")))
    lines = re.findall(rf"^{PROGRAM.name}:(\d+): error", report, re.MULTILINE)
    assert set(map(int, lines)) == REJECTED, report


@pytest.mark.slow
def test_pyright_rejects_the_marked_lines_only(run):
    report = json.loads(run("pyright", "--outputjson", "--pythonpath", sys.executable))
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    found = {error["range"]["start"]["line"] + 1: error["message"] for error in errors}
    assert set(found) == REJECTED, found
