"""Compiles the C files into a library for this machine's CPU, once, and binds its functions."""

import ctypes
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trainers.config.errors import ConfigError
from trainers.data.cache import Cache
from trainers.kernels.arguments import BLOCK, BUCKET
from trainers.kernels.native import Unsupported

FOLDER = Path(__file__).parent
DTYPE_FLAGS = {torch.float32: [], torch.bfloat16: ["-DBF16"], torch.float16: ["-DFP16"]}
# Never -ffast-math: a gradient that is not finite must stay so, and sums must keep their order.
FLAGS = ["-O2", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
FLAGS += ["-shared", "-fPIC", f"-DBLOCK={BLOCK}", f"-DBUCKET={BUCKET}"]
THIS_CPU = ["-march=native"]
FROM_STDIN = ["-x", "c", "-"]


def source() -> str:
    """Return all files as one translation unit."""
    paths = [FOLDER / "vector.h", FOLDER / "product.h", *sorted(FOLDER.glob("*.c"))]
    return "".join(f'#line 1 "{path.name}"\n{path.read_text()}' for path in paths)


def compile_to(path: Path, compiler: Sequence[str], dtype: torch.dtype, target: Sequence[str]) -> None:
    """Compile the library for one dtype. `target` has the flags that name the CPU."""
    flags = [*FLAGS, *DTYPE_FLAGS[dtype], *target]
    _run([*compiler, *flags, *FROM_STDIN, "-o", str(path), "-lm"], stdin=source())


def load(dtype: torch.dtype, target: Sequence[str] = THIS_CPU) -> dict[str, Callable[..., None]]:
    """Return the kernels by name. Of the ranks that ask at once, one builds the library and the others wait for it."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # These macros name the compiler's version and the CPU's extensions. Nodes that share a cache may differ in both.
    macros = _run([*compiler, *target, "-dM", "-E", *FROM_STDIN], stdin="")
    key = [source(), FLAGS, DTYPE_FLAGS[dtype], sorted(macros.splitlines()), platform.libc_ver()]
    try:
        path = Cache().file("kernels", key, lambda partial: compile_to(partial, compiler, dtype, target))
        library = ctypes.CDLL(str(path))
    except ConfigError as error:  # A prepared run needs nothing else written there.
        raise Unsupported(f"their library cannot be stored ({error})") from error
    except OSError as error:
        raise Unsupported(f"their library cannot be loaded ({error})") from error
    return _bind(library)


def _bind(library: ctypes.CDLL) -> dict[str, Callable[..., None]]:
    """Return the library's kernels, each with the types that its declaration in the source has."""
    kernels: dict[str, Callable[..., None]] = {}
    for name, parameters in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source(), re.MULTILINE):
        if hasattr(library, name):  # Some exist for one dtype only.
            function = library[name]
            function.argtypes = [_ctype_of(parameter) for parameter in parameters.split(",")]
            function.restype = None
            kernels[name] = function
    return kernels


def _ctype_of(parameter: str) -> type:
    if "*" in parameter:
        return ctypes.c_void_p
    return {"long": ctypes.c_long, "float": ctypes.c_float}[parameter.split()[0]]


def _run(command: Sequence[str], stdin: str) -> str:
    """Run the compiler, and return what it prints."""
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unsupported(f"there is no C compiler `{command[0]}` (install gcc, or name another in CC)") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"status {result.returncode}")
        raise Unsupported(f"`{command[0]}` cannot build them ({cause.strip()})")
    return result.stdout
