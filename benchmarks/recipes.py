"""Each recipe's memory, counted on fake tensors, beside its estimate: python -m benchmarks.recipes.

See docs/performance.md.
"""

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks import markdown
from benchmarks.fake import step
from launchers.dispatch import open_launcher
from trainers.config.groups import groups
from trainers.config.loading import arguments
from trainers.launch import compose_job
from trainers.planning import fit, layout, memory
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import find_shape

RECIPES = groups()["experiment"][1:]


class Comparison(NamedTuple):
    """Both sides leave out `memory.ACCELERATOR_OVERHEAD`, which no tensor shows."""

    setup: RunSetup
    counted: step.Peaks
    estimated: step.Peaks


def compare(overrides: Sequence[str]) -> Comparison:
    """Count and estimate the run that these overrides describe, at the lengths that a dry run assumes."""
    launcher = open_launcher(compose_job(arguments.parse([*overrides, "dry_run=true"])))
    config = launcher.job.config
    shape = find_shape(config.model, may_ask_hub=False)
    assert shape and launcher.devices
    setup = fit.assumed_setup(config, shape, launcher.devices)
    fit.choose_engine(setup)

    estimate = memory.estimate(setup, config.engine)
    overhead = memory.ACCELERATOR_OVERHEAD
    estimated = step.Peaks(estimate.update - overhead, max(estimate.sampling - overhead, 0))

    # The first stage of a pipeline keeps the most passes, and the last has the head.
    ranks = [0, setup.devices - 1] if config.engine.pp > 1 else [0]
    updates, samplings = zip(*(_count_in_new_process(setup, rank) for rank in ranks), strict=True)
    return Comparison(setup, step.Peaks(max(updates), max(samplings)), estimated)


def _count_in_new_process(setup: RunSetup, rank: int) -> step.Peaks:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([step.__name__])  # The imports take longer than a small count.
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(step.count, setup, rank).result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of each recipe, such as model.config.num_hidden_layers=2")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    options = parser.parse_args()
    print(markdown.header("Recipe", "Ranks", "Engine", "Phase", "Counted GiB", "Estimated GiB", "Ratio"))
    for recipe in options.only:
        setup, counted, estimated = compare([f"experiment={recipe}", *options.overrides])
        run = (f"`{recipe}`", setup.devices, layout.describe(setup.config.engine))
        for phase, count, estimate in zip(step.Peaks._fields, counted, estimated, strict=True):
            if count:
                sizes = (f"{count / memory.GIB:.1f}", f"{estimate / memory.GIB:.1f}")
                print(markdown.row(*run, phase, *sizes, f"{estimate / count:.2f}"), flush=True)


if __name__ == "__main__":
    main()
