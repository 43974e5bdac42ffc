"""The C library: every vector width, other CPUs' instructions, threads, and how it is built."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support import runs
from trainers.kernels import AttentionWindow, KernelRequest, ScanInputs, ScanSpec, dispatch, probes
from trainers.kernels.c import CBackend, build, load_backend

CPU = runs.CPU.torch_device
ATTENTIONS = [
    probes.AttentionShape(9, 3, 64, 64, AttentionWindow(), None, False),
    probes.AttentionShape(4, 2, 80, 24, AttentionWindow(sliding=7), 0.5, True),
    probes.AttentionShape(14, 1, 8, 8, AttentionWindow(chunk=50), None, False),
]
SCANS = [probes.ScanShape(4, 2, 40, 37, is_delta=True), probes.ScanShape(3, 1, 6, 64, is_delta=False)]
DEMANDS = [
    *(
        KernelRequest(trial, (shape,))
        for shape in ATTENTIONS
        for trial in (probes.pack_attention, probes.decode_attention)
    ),
    KernelRequest(probes.rms_norm, (1077,)),
    KernelRequest(probes.gated_silu, ()),
    KernelRequest(probes.rotate, (3, 80)),
    KernelRequest(probes.linear, (1001, 70, True)),
    KernelRequest(probes.softmax, (10_007, None)),
    KernelRequest(probes.softmax, (5, 2.0)),
    KernelRequest(probes.convolve, (probes.ConvolutionShape(301, 4, has_bias=True, has_silu=True),)),
    KernelRequest(probes.convolve_step, (probes.ConvolutionShape(301, 3, has_bias=False, has_silu=False),)),
    *(KernelRequest(trial, (shape,)) for shape in SCANS for trial in (probes.scan, probes.scan_step)),
    KernelRequest(probes.adamw, ()),
]
DRAWS = [KernelRequest(probes.draw, (size, *way)) for size in (5, 10_007) for way in [(0, 0), (1, 0), (0, 1)]]


def assert_passes_its_trials(form, dtype):
    for demand in DEMANDS + DRAWS * (dtype == torch.float32):
        assert dispatch.compare(form, demand, dtype, CPU) is None, demand


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)(f"{program} is not installed.")


@pytest.mark.parametrize("dtype", build.DTYPE_FLAGS, ids=str)
def test_this_cpus_library_gives_the_portable_results_on_three_threads(dtype):
    torch.set_num_threads(3)
    try:
        assert_passes_its_trials(load_backend(dtype), dtype)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("is_delta", [True, False])
def test_a_long_scan_equals_its_definition_in_float64_however_fast_it_forgets(is_delta):
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, 1, 700, 4, 24), dim=-1)
    decay = -torch.rand(1, 700, 4) * torch.tensor([1e-3, 0.1, 5.0, 100.0])
    tensors = [query, key, torch.randn(1, 700, 4, 20), torch.rand(1, 700, 4), decay, torch.randn(1, 4, 24, 20)]

    def by_definition(*inputs):
        state, outputs = inputs[-1], []
        for query, key, value, step, decay in zip(*(one.unbind(1) for one in inputs[:-1]), strict=True):
            state = state * decay.exp()[..., None, None]
            error = value[..., None, :] - is_delta * key[..., None, :] @ state
            state = state + key[..., None] * error * step[..., None, None]
            outputs.append((query[..., None, :] @ state)[..., 0, :])
        return torch.stack(outputs, 1), state

    def ours(*inputs):
        return load_backend(torch.float32).scan(ScanInputs(*inputs[:-1]), ScanSpec(is_delta), inputs[-1])

    results = []
    for function, dtype in ((ours, torch.float32), (by_definition, torch.float64)):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        output, state = function(*leaves)
        results.append([output, state, *torch.autograd.grad(output.sin().sum() + state.sin().sum(), leaves)])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_passes_of_any_size_keep_the_same_threads():
    form, states = load_backend(torch.float32), [torch.ones(rows, 576) for rows in (999, 40, 1, 999)]
    torch.set_num_threads(6)
    try:
        form.gated_silu(states[0], states[0])
        before = set(Path("/proc/self/task").iterdir())
        for one in states:
            form.gated_silu(one, one)
        assert set(Path("/proc/self/task").iterdir()) <= before
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("lanes", "dtype"), [(4, torch.float32), (8, torch.bfloat16), (16, torch.bfloat16)], ids=str)
def test_the_vector_widths_of_other_cpus(lanes, dtype):
    """The compiler makes each width from the instructions that this CPU has."""
    assert_passes_its_trials(CBackend(build.load(dtype, [*build.THIS_CPU, f"-DLANES={lanes}"])), dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It needs a compiler for x86-64.")
@pytest.mark.parametrize(
    ("compiler", "target", "dtype", "instruction"),
    [
        ("gcc", "-march=haswell", torch.float32, r"vfmadd\w+ps .*ymm"),
        ("gcc", "-march=skylake-avx512", torch.float32, r"vfmadd\w+ps .*zmm"),
        ("gcc", "-march=cooperlake", torch.bfloat16, r"vdpbf16ps .*zmm"),
        ("aarch64-linux-gnu-gcc", "-march=armv8-a", torch.float32, r"fmla\sv[0-9]+\.4s"),
        ("aarch64-linux-gnu-gcc", "-march=armv8-a", torch.bfloat16, r"fmla\sv[0-9]+\.4s"),
    ],
    ids=str,
)
def test_it_compiles_without_a_warning_to_each_cpus_vector_instructions(compiler, target, dtype, instruction, tmp_path):
    require(compiler)
    build.compile_to(tmp_path / "kernels.s", [compiler], dtype, [target, "-S", "-Wall", "-Werror"])
    subprocess.run(["grep", "-qP", instruction.replace(" ", r"\s"), tmp_path / "kernels.s"], check=True)


def test_of_those_that_start_together_one_builds_and_later_ones_find_it(tmp_path, monkeypatch):
    compiler = tmp_path / "my cc"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) echo >> "{tmp_path}/builds";; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", f"'{compiler}'")
    monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "cache"))
    with ThreadPoolExecutor(4) as pool:
        libraries = [*pool.map(build.load, [torch.float32] * 4), build.load(torch.float32)]
    assert (tmp_path / "builds").read_text() == "\n"
    assert all(dispatch.compare(CBackend(one), DEMANDS[-1], torch.float32, CPU) is None for one in libraries)
