"""Compiles the Triton form's launches for a GPU that is not there, with what its launchers really pass."""

import importlib
import os
import pkgutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from trainers.kernels import probes
from trainers.kernels import triton as package


class Target(NamedTuple):
    gpu: GPUTarget
    shared_memory: int


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": Target(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class Version(NamedTuple):
    """What Triton compiles a kernel for. A launch that differs in any of these has it compiled again."""

    kernel: Any
    specialization: tuple
    options: tuple

    @property
    def name(self):
        return self.kernel.__name__


class Recorder(package.TritonBackend):
    """The form as it would act on the target. It notes its launches, and runs none."""

    def __init__(self, target):
        self.target = TARGETS[target]
        self.backend = make_backend(self.target.gpu)
        self.launches = {}  # by version

    def shared_memory(self, like):
        return self.target.shared_memory

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        bound, specialization, options = bind(*arguments, **constants)
        self.launches[Version(kernel, tuple(specialization), tuple(options.items()))] = constants, bound

    def adamw(self, parameters, settings):
        """The counts of steps cannot be read from the meta device."""
        super().adamw([one._replace(step=torch.zeros(())) for one in parameters], settings)

    def run_trial(self, trial, dtype, *shape):
        trial(self, probes.Inputs(dtype, dtype, torch.device("meta")), *shape)

    def compile(self, version):
        constants, bound = self.launches[version]
        packed = version.kernel._pack_args(self.backend, constants, bound, version.specialization, version.options)
        options, signature, constexprs, attributes = packed
        source = ASTSource(version.kernel, signature, constexprs, attributes)
        return triton.compile(source, target=self.target.gpu, options=options.__dict__)


def kernel_names():
    """Return the package's kernels: its Triton functions that none of the others calls."""
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    functions = {one for module in modules for one in vars(module).values() if isinstance(one, triton.KernelInterface)}
    called = {name for function in functions for name in function.fn.__code__.co_names}
    return {function.__name__ for function in functions} - called


def inspect_binary(compiled, folder, option):
    """Return what NVIDIA's cuobjdump, which comes with Triton, says of a compiled kernel."""
    path = folder / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    tools = triton.knobs.nvidia
    environment = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    command = [tools.cuobjdump.path, option, path]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
