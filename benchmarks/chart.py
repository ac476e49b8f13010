"""Draw the README's chart from a run: `python -m benchmarks.chart RESULTS.json docs/speed.svg`."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from `python -m benchmarks all --json FILE`")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())["results"]
    results.sort(key=lambda result: result["ratio"])

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "deeplayer"})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    bars = axes.barh([r["workload"] for r in results], [r["ratio"] for r in results], height=0.6)
    peers = [
        min(
            (e for e in result["entries"] if e["name"] != "deeplayer" and e["microseconds"]),
            key=lambda entry: entry["microseconds"],
        )["name"]
        for result in results
    ]
    labels = [f"{r['ratio']:.1f}× {peer}" for r, peer in zip(results, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.set_xscale("log")
    axes.set(xlim=(1, 3 * results[-1]["ratio"]), xlabel="speed over the peer's (log scale)")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1×", "2×", "5×", "10×", "20×", "50×"])
    axes.minorticks_off()
    axes.set_title("One training step on two CPU cores", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
