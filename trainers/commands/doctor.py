"""`doctor`: what each node has, whether its devices compute right, and how fast they are."""

import contextlib
import importlib.metadata
import itertools
import platform
import socket
import sys
import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from trainers import kernels
from trainers.config.errors import RunError, brief
from trainers.config.reward_mix import judges_final_answer
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.reporting.console import console, show_plan

NEEDED = ("torch", "transformers", "accelerate", "safetensors", "pyarrow", "greenlet", "webencodings", "xopen")
OPTIONAL = {
    "math-verify": "reward=math",
    "peft": "LoRA",
    "deepspeed": "ZeRO",
    "datasets": "data from the hub",
    "bitsandbytes": "adamw_8bit and nf4",
    "openai": "rollout.agent",
    "aiohttp": "rollout.agent",
    "tensorboard": "logger=[tensorboard]",
    "wandb": "logger=[wandb]",
}
QUANTIZED_TOLERANCE = 0.15  # Relative to the norm. nf4 itself loses about 0.09.


@dataclass(frozen=True)
class Findings:
    """What one rank has found."""

    host: str
    device: str
    versions: dict[str, str | None]  # None stands for a library that is missing.
    flops: float
    kernels: str
    problems: list[str]


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """Show each node's findings. Raise RunError on all ranks if any has found a problem."""
    precision = device.resolve_precision(config.train.precision)
    own = _examine(config, device, precision)
    peers.init_process_group(config.hw.backend, device)
    all_reduce = _check_all_reduce(device, peers, own.problems)
    ranks = peers.all_gather_object(own)

    if peers.is_main_process:
        if notes:
            show_plan(notes)
        for host, group in itertools.groupby(ranks, lambda rank: rank.host):
            show_plan(_describe(host, list(group), precision))
        count = "1 rank" if peers.size == 1 else f"{peers.size} ranks"
        console.print(f"All-reduce over {count} on {config.hw.backend}: {all_reduce}")
    peers.barrier()

    problems = [f"{rank.host}: {problem}" for rank in ranks for problem in rank.problems]
    if problems:
        raise RunError("; ".join(dict.fromkeys(problems)) + ".")
    if peers.is_main_process:
        console.print("No problem found.", style="bold")


def _examine(config: Config, device: Device, precision: str) -> Findings:
    """Run the checks that need no other rank."""
    versions: dict[str, str | None] = {"Python": platform.python_version(), **device.runtime()}
    for name in (*NEEDED, *OPTIONAL):
        versions[name] = _version(name)
    needed = list(NEEDED)
    if judges_final_answer(config.reward):
        needed.append("math-verify")

    problems = [f"{name} cannot be imported" for name in needed if not versions[name]]
    problems += _check_arithmetic(device, precision)
    # It has kernels for CPUs and GPUs. On other devices, a run refuses the keys that need it.
    if versions["bitsandbytes"] and (device.is_cpu or device.has_triton):
        problems += _check_bitsandbytes(device)
    kernels_in_use = _start_kernels(config, device, problems)
    return Findings(
        host=socket.gethostname(),
        device=f"{device.name}, {device.total_bytes() / 2**30:.0f} GiB each",
        versions=versions,
        flops=device.measure_flops(precision),
        kernels=kernels_in_use,
        problems=problems,
    )


def _describe(host: str, ranks: list[Findings], precision: str) -> dict[str, str]:
    """Return the lines on one node, by their labels."""
    versions = ranks[0].versions
    missing = []
    for name, version in versions.items():
        if not version:
            missing.append(f"{name} (for {OPTIONAL[name]})" if name in OPTIONAL else name)
    device_counts = Counter(rank.device for rank in ranks)
    rates = ", ".join(f"{rank.flops / 1e9:,.0f}" for rank in ranks)
    return {
        "node": host,
        "devices": "; ".join(f"{count} x {name}" for name, count in device_counts.items()),
        "products": f"{rates} GFLOP/s in {precision}",
        "kernels": "; ".join(dict.fromkeys(rank.kernels for rank in ranks)),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "missing": ", ".join(missing) or "nothing",
    }


def _version(distribution: str) -> str | None:
    """Return a library's version, or None if it cannot be imported."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(distribution.replace("-", "_"))
    except Exception:  # A library that does not fit the vendor's torch can fail in any way.
        traceback.print_exc()
        return None
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _check_arithmetic(device: Device, precision: str) -> list[str]:
    """Compare a step of attention and AdamW, which is what training asks of a device, with float64 on the CPU."""

    def gradient(torch_device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        states = torch.randn(1, 4, 64, 32, generator=generator).to(torch_device, dtype)
        weight = (torch.randn(32, 32, generator=generator) / 6).to(torch_device).requires_grad_()
        keys = states @ weight.to(dtype)
        attended = F.scaled_dot_product_attention(states, keys, keys, is_causal=True)
        attended.float().logsumexp(-1).sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
        assert weight.grad is not None
        return weight.grad.cpu()

    expected = gradient(torch.device("cpu"), torch.float64)
    try:
        error = _relative_error(gradient(device.torch_device, device.dtype_for(precision)), expected)
    except Exception as failure:  # A vendor's build can fail in any way.
        return [f"a training step fails with {brief(failure)}"]
    tolerance = 1e-3 if precision == "fp32" else 5e-2
    return [] if error < tolerance else [f"a gradient in {precision} is off by {error:.1%}"]


def _check_bitsandbytes(device: Device) -> list[str]:
    """Use its kernels, since it can be imported even where its native library has failed to load."""
    problems = []
    for label, error_of in {"an 8-bit optimizer step": _8bit_error, "quantizing to nf4": _nf4_error}.items():
        # Tensors of fewer than 4,096 numbers would get an fp32 optimizer.
        matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).to(device.torch_device)
        try:
            error = error_of(matrix)
        except Exception as failure:  # A vendor's build can fail in any way.
            problems.append(f"in bitsandbytes, {label} fails with {brief(failure)}")
            continue
        if not error < QUANTIZED_TOLERANCE:
            problems.append(f"in bitsandbytes, {label} is off by {error:.0%}")
    return problems


def _8bit_error(gradient: torch.Tensor) -> float:
    from bitsandbytes.optim import AdamW8bit

    weight = torch.zeros_like(gradient, requires_grad=True)
    weight.grad = gradient.clone()
    AdamW8bit([weight], lr=1.0, weight_decay=0.0).step()
    expected = -gradient.sign()  # Adam's first step is the learning rate, against the gradient.
    return _relative_error(weight.detach(), expected)


def _nf4_error(matrix: torch.Tensor) -> float:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    restored = dequantize_4bit(*quantize_4bit(matrix, quant_type="nf4"))
    return _relative_error(restored, matrix)


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _start_kernels(config: Config, device: Device, problems: list[str]) -> str:
    """Return which kernels a run would use here. A refusal is added to `problems`."""
    try:
        kernels.start(config.hw.kernels, device.torch_device)
    except RunError as error:  # Under hw.kernels=native. The other ranks must still get this one's findings.
        problems.append(str(error).removesuffix("."))
        return "none that hw.kernels allows"
    return kernels.describe(device.torch_device)


def _check_all_reduce(device: Device, peers: Peers, problems: list[str]) -> str:
    """Return how fast a large all-reduce is. A wrong sum is added to `problems`."""
    if peers.size == 1:
        return "nothing to send"
    size = 2**22 if device.is_cpu else 2**26
    tensor = torch.full([size], peers.rank + 1.0, device=device.torch_device)
    peers.all_reduce([tensor])
    expected = peers.size * (peers.size + 1) / 2
    if not (tensor == expected).all():
        problems.append("an all-reduce gives a wrong sum")
    seconds = device.best_time(lambda: peers.all_reduce([tensor]))
    bus = tensor.nbytes / seconds * 2 * (peers.size - 1) / peers.size  # This is how nccl-tests define it.
    return f"{tensor.nbytes // 2**20} MiB in {seconds * 1e3:.1f} ms, a bus bandwidth of {bus / 1e9:.2f} GB/s"
