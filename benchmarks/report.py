"""Results as a table and as JSON, and the options that every comparison takes."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks.measure import verdict
from benchmarks.race import PEERS, Result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def comparison_parser(program: str, about: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {program}", description=about)
    add = parser.add_argument
    add("--peers", nargs="*", choices=PEERS, help="whom to run against; none times deeplayer alone")
    add("--seconds", type=float, default=seconds, help="to time each contestant, over all rounds")
    add("--rounds", type=positive, default=3, help="turns for each contestant; the median counts")
    add("--avx2", action="store_true", help="hold both sides to AVX2")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def table(result: Result, peak_gflops: float) -> str:
    job, workload = result.job, result.job.workload
    floor = job.flops / peak_gflops / 1e3
    lines = [
        f"{workload.name}: {job.interface}, batch {workload.batch}, {job.source}; "
        f"dense floor {floor:,.1f} µs at {peak_gflops:g} GFLOP/s",
        f"  {'':22}  µs a step  spread  GFLOP/s  share  peak MB      gap",
    ]
    for entry in result.entries:
        if not entry.failure:
            time = entry.microseconds
            spread = (max(entry.rounds) - min(entry.rounds)) / time
            gap = "-" if entry.gap is None else f"{entry.gap:.0e}"
            lines.append(
                f"  {entry.name:22}{time:11,.1f}{spread:8.0%}{job.flops / time / 1e3:9.0f}"
                f"{floor / time:7.0%}{entry.megabytes:9.0f}{gap:>9}"
            )
    if result.ratio is not None and result.fastest_peer is not None:
        targets = [
            f"; {name} {target:g}× {verdict(result.ratio >= target and not result.problems)}"
            for name, target in (("must", workload.must), ("goal", workload.goal))
            if target
        ]
        lines.append(f"  {result.ratio:.2f}× {result.fastest_peer.name}{''.join(targets)}")
    return "\n".join(lines + [f"  {problem}" for problem in result.problems])


def record(result: Result) -> dict[str, Any]:
    workload = result.job.workload
    return {
        "workload": workload.name,
        "model": repr(workload.stages),
        "batch": workload.batch,
        "interface": result.job.interface,
        "data": result.job.source,
        "flops": result.job.flops,
        "ratio": result.ratio,
        "must": workload.must,
        "goal": workload.goal,
        "problems": result.problems,
        "entries": [
            dataclasses.asdict(entry)
            | {"microseconds": None if entry.failure else entry.microseconds}
            for entry in result.entries
        ],
    }


def finish(records: list[dict[str, Any]], options: argparse.Namespace) -> int:
    """Write the JSON file if one was asked for. The exit status is 1 if any result is unsound."""
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"avx2": options.avx2, "results": records}, indent=1))
    return int(any(each["problems"] for each in records))
