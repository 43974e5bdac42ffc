"""A process in which Triton's interpreter runs the kernels on CPU tensors.

Triton decides between compiler and interpreter as each function is defined, its own included, and the interpreter
patches Triton's modules. So it gets a process of its own, to which tests send the functions of `triton_cases.py`.
"""

import functools
import multiprocessing
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

LAUNCHED = set()  # the names of the kernels that have run


def start():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare():
    assert "triton" not in sys.modules
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    np.seterr(all="ignore")  # Kernels count on IEEE's infinities.
    _patch_interpreter()

    from trainers.kernels.triton import TritonBackend

    launch = TritonBackend.launch

    def note_and_launch(form, kernel, *arguments, **constants):
        LAUNCHED.add(kernel.__name__)
        launch(form, kernel, *arguments, **constants)

    TritonBackend.launch = note_and_launch


def _patch_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang

    # Triton patches its language again at each call of a function, which takes most of a kernel's time.
    @functools.cache
    def patch_for(module):
        patch_language(types.SimpleNamespace(__globals__=vars(sys.modules[module])))
        # The bounds of a loop are arrays of one element, which `int` refuses since NumPy 2.4.
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = lambda function: patch_for(function.__module__)
    # Checking each integer operation for overflow costs as much again, and its result is dropped outside debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
