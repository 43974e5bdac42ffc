"""The part that compares the native kernels with the portable ones."""

from trainers.acceptance import shapes
from trainers.acceptance.device import first_device
from trainers.acceptance.outcome import SKIPPED, Machine, Outcome
from trainers.devices import DTYPES
from trainers.kernels.conformance import check_native_kernels


def compare(machine: Machine) -> Outcome:
    """Try each native kernel at real models' shapes, in the run's precision and in fp32."""
    device = first_device(machine)
    precisions = list(dict.fromkeys([device.resolve_precision(machine.config.train.precision), "fp32"]))
    models = [shapes.shape_of(model) for model in shapes.ACCELERATOR_MODELS]
    found = check_native_kernels(models, [DTYPES[precision] for precision in precisions], device.torch_device)
    if found is None:
        return Outcome(SKIPPED, "This kind of device has only the portable kernels.")
    agreeing = found.comparisons - len(found.failures)
    summary = (
        f"{agreeing} of {found.comparisons} trials agree with the portable kernels, in {' and '.join(precisions)}."
    )
    if found.failures:
        summary += f" The first that does not is {found.failures[0]}."
    return Outcome.passed_if(not found.failures, summary, trials=found.comparisons, failures=found.failures)
