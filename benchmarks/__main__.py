"""Time this trainer beside its peers on the same work: python -m benchmarks DATA. See docs/performance.md."""

import argparse
import importlib.metadata
import importlib.util
import sys
import tempfile
from pathlib import Path

from benchmarks import growth, markdown
from benchmarks.comparison import Comparison, beside_samplers, beside_trl
from benchmarks.other_models import prepared
from benchmarks.runs import DEVICE
from benchmarks.workloads import WORKLOADS

PARTS = [*WORKLOADS, "sampler", "growth"]
FLOPS_TRIALS = 30  # before each part, and at the end


def main() -> None:
    """Print the tables to standard output, and each run's own figures to standard error."""
    arguments = _parse_arguments()
    results: list[tuple[str, Comparison]] = []
    peak_flops = 0.0  # the best of all trials, since a busy machine can only be slower
    for part in arguments.only:
        if part == "growth":
            continue
        peak_flops = max(peak_flops, _measure_flops())
        print(f"{part}, at {peak_flops / 1e9:,.0f} GFLOP/s so far", file=sys.stderr)
        if part == "sampler":
            comparisons = list(beside_samplers(arguments.data, arguments.vllm_python))
        else:
            with tempfile.TemporaryDirectory() as scratch:
                comparisons = list(beside_trl(prepared(WORKLOADS[part], Path(scratch)), arguments.data))
        for comparison in comparisons:
            print(comparison, file=sys.stderr)
            results.append((part, comparison))

    _print_results(results, max(peak_flops, _measure_flops()))
    if "growth" in arguments.only:
        print("", *growth.table(), sep="\n")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    files = ", ".join(dict.fromkeys(work.file for work in WORKLOADS.values() if work.file))
    parser.add_argument("data", type=lambda name: Path(name).absolute(), help=f"a folder with {files}")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    vllm_python = sys.executable if importlib.util.find_spec("vllm") else None
    parser.add_argument("--vllm-python", default=vllm_python, help="an interpreter that has vLLM and this package")
    arguments = parser.parse_args()

    for part in set(arguments.only) - {"growth", "images"}:
        path = arguments.data / WORKLOADS["gsm8k" if part == "sampler" else part].file
        if not path.is_file():
            parser.error(f"{part} needs {path}")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed: pip install '.[bench]'")
    return arguments


def _measure_flops() -> float:
    return max(DEVICE.measure_flops("auto") for _ in range(FLOPS_TRIALS))


def _print_results(results: list[tuple[str, Comparison]], peak_flops: float) -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{DEVICE.name}, {peak_flops / 1e9:,.0f} GFLOP/s in {DEVICE.resolve_precision('auto')}; {versions}\n")
    print(markdown.header("Workload", "Measure", "Ours", "Peer", "Ratio", "Peak GiB: ours, peer", "Share of the limit"))
    for part, result in results:
        share = "" if result.flops_per_second is None else f"{result.flops_per_second / peak_flops:.0%}"
        cells = [part, result.measure, result.ours, result.peer, result.ratio, result.peak_gib, share]
        print(markdown.row(*cells), flush=True)


if __name__ == "__main__":
    try:
        main()
    except ChildProcessError as failure:
        sys.exit(str(failure))
