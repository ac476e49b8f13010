"""Time generated models beside the fastest peer, to find the slow corners."""

import contextlib
import statistics
import sys

from benchmarks.generated import generate
from benchmarks.jobs import make_job
from benchmarks.measure import verdict
from benchmarks.race import Result, Track
from benchmarks.report import comparison_parser, finish, positive, record

INTERFACES = ("fit", "loop", "predict")


def line(result: Result) -> str:
    parts = [f"  {result.job.interface:8}"]
    if result.ratio is not None:
        parts.append(f"{result.ratio:6.2f}×")
    for entry in (result.ours, result.fastest_peer):
        if entry is not None and not entry.failure:
            parts.append(f"{entry.name} {entry.microseconds:,.1f} µs")
    return "  ".join(parts + result.problems)


def summary(interface: str, ratios: dict[str, float], models: int, derived: bool = False) -> str:
    """`ratios` holds the sound results only; the target needs all of the models."""
    if not ratios:
        return f"{interface}: no ratio for any of {models} models"
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    least_mean, least = (2.5, 1) if interface == "fit" and not derived else (2, 0.9)
    met = len(ratios) == models and mean >= least_mean and ratios[worst] >= least
    target = f"; mean {least_mean}× and none under {least}× {verdict(met)}"
    return (
        f"{interface}: geometric mean {mean:.2f}× over {len(ratios)} of {models} models, worst "
        f"{ratios[worst]:.2f}× (model {worst})" + (target if interface != "predict" else "")
    )


def main(arguments: list[str] | None = None) -> int:
    parser = comparison_parser("benchmarks.sweep", __doc__, seconds=0.24)
    parser.set_defaults(peers=["pytorch", "jax"])  # torch.compile needs many seconds a model
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--models", type=positive, default=40)
    add("--derived", action="store_true", help="models of Derived layers, against JAX")
    add("--only", type=int, nargs="+", metavar="NUMBER", help="just these of the seed's models")
    add("--interface", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args(arguments)
    models = generate(options.seed, options.models, options.derived)
    if options.only:
        if not all(0 <= number < len(models) for number in options.only):
            parser.error(f"--only takes numbers from 0 to {len(models) - 1}")
        models = [models[number] for number in options.only]

    print(f"Seed {options.seed}, synthetic data. A ratio is the fastest peer's time over ours.")
    records = []
    ratios: dict[str, dict[str, float]] = {interface: {} for interface in options.interface}
    with contextlib.closing(Track(options.seconds, options.rounds, options.avx2)) as track:
        for model in models:
            print(f"{model.name}: batch {model.batch} of {model.inputs} {model.shape}", end=", ")
            print(" >> ".join(map(repr, model.stages)))
            job = make_job(model)
            for interface in options.interface:
                result = track.race(job._replace(interface=interface), options.peers)
                print(line(result), flush=True)
                records.append(record(result))
                if result.ratio is not None and not result.problems:
                    ratios[interface][model.name] = result.ratio
    for interface in options.interface:
        print(summary(interface, ratios[interface], len(models), options.derived))
    return finish(records, options)


if __name__ == "__main__":
    sys.exit(main())
