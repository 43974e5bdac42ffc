"""Whether the calls of a sync reward can overlap, in threads, and still return what they would in turn.

Threads would break a function that keeps state, sets signals or has a scratch file. No call need show that, so the
answer comes from the source: of the function, and of the user's other functions that it names. All that they use
must be known to be safe.
"""

import ast
import builtins
import inspect
import os
import re
import sysconfig
import textwrap
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType, NoneType
from typing import Any

CLIENTS = {"anthropic", "httpx", "openai", "requests", "urllib"}
HARMLESS = {"json", "logging", "math", "re", "statistics", "string", "textwrap", "time", "typing"}
UNSAFE_BUILTINS = {"__import__", "delattr", "eval", "exec", "getattr", "globals", "input", "setattr", "vars"}

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CHANGING_METHODS = {*dir(list), *dir(dict), *dir(set)} - {*dir(tuple), *dir(MappingProxyType), *dir(frozenset)}
_STATUS = {"is_success", "ok", "status", "status_code"}  # Of a server's response.
_OVERWRITING_MODE = re.compile(r"[rabt]?[wx+][bt+]*")


class Survey(ast.NodeVisitor):
    """What a function uses. It is never called for this."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._obstacles: list[str] = []
        self._calls_server = self._sleeps = self._handles_errors = False
        self._opens = self._has_overwriting_mode = self._changes_containers = False
        self._container: str | None = None  # The name of a list, dict or set that outlives a call.
        self._scope: Mapping[str, Any] = {}
        self._seen: dict[int, Any] = {}
        self._use("its own state", function)

    @property
    def waits(self) -> bool:
        """A function that only computes gains nothing from threads."""
        return self._calls_server or self._sleeps

    @property
    def obstacle(self) -> str | None:
        """Why its calls must take turns. It completes the sentence "It ..."."""
        if self._obstacles:
            return self._obstacles[0]
        if self._container and self._changes_containers:
            return f"may change {self._container}"
        if self._opens and self._has_overwriting_mode:
            return "may overwrite a file"
        if self._calls_server and self._sleeps:
            return "pauses between its requests"
        if self._calls_server and self._handles_errors:
            return "handles errors, which could turn a busy server's refusals into scores"
        return None

    def _use(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            self._has_overwriting_mode |= bool(_OVERWRITING_MODE.fullmatch(value))
            return
        if isinstance(value, bytes | int | float | NoneType) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._sleeps |= value is time.sleep
        self._opens |= value is open
        if type(value) in (list, dict, set):
            self._container = name
        if type(value) in (list, dict, set, tuple, frozenset):
            for item in value.values() if isinstance(value, dict) else value:
                self._use(name, item)
        elif isinstance(value, FunctionType) and not value.__code__.co_filename.startswith((*_LIBRARIES, "<")):
            self._read(name, value)
        elif not _is_safe_builtin(value):
            self._use_package(name, value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", ""))

    def _use_package(self, name: str, module: str | None) -> None:
        package = str(module).partition(".")[0]
        self._calls_server |= package in CLIENTS
        if package not in CLIENTS | HARMLESS:
            self._obstacles.append(f"uses {name}")

    def _read(self, name: str, function: FunctionType) -> None:
        code, outer_scope = function.__code__, self._scope
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except (OSError, SyntaxError, ValueError):
            self._obstacles.append(f"uses {name}, whose source cannot be read")
            return
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._use(f"a default of `{code.co_name}`", default)
        own = dict.fromkeys(code.co_varnames + code.co_cellvars) | dict(zip(code.co_freevars, cells, strict=True))
        self._scope = ChainMap(own, function.__globals__, vars(builtins))
        self.visit(tree)
        self._scope = outer_scope

    def _module_of(self, node: ast.expr) -> Any:
        """Return the module that `os` or `urllib.request` stands for, or None."""
        found = None
        if isinstance(node, ast.Name):
            found = self._scope.get(node.id)
        elif isinstance(node, ast.Attribute):
            found = getattr(self._module_of(node.value), node.attr, None)
        return found if inspect.ismodule(found) else None

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._use("text", node.value)

    def visit_Name(self, node: ast.Name) -> None:
        self._use(f"`{node.id}`", self._scope.get(node.id))

    def visit_Attribute(self, node: ast.Attribute) -> None:
        name, module = f"`{ast.unparse(node)}`", self._module_of(node.value)
        self._changes_containers |= node.attr in _CHANGING_METHODS
        self._handles_errors |= node.attr in _STATUS
        if not isinstance(node.ctx, ast.Load):
            self._obstacles.append(f"sets {name}")
        if module:
            self._use(name, getattr(module, node.attr, None))
        else:
            self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._changes_containers = True
            if isinstance(node.value, ast.Attribute):  # Such as a client's headers.
                self._obstacles.append(f"changes `{ast.unparse(node.value)}`")
        self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> None:
        self._changes_containers |= isinstance(node, ast.AugAssign)
        self._handles_errors |= isinstance(node, ast.ExceptHandler)
        if isinstance(node, ast.Global | ast.Nonlocal):
            self._obstacles.append(f"sets `{node.names[0]}`")
        elif isinstance(node, ast.AsyncFunctionDef):
            self._obstacles.append(f"uses the async function `{node.name}`")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            self._sleeps |= "time" in modules
            for module in modules:
                self._use_package(f"`{module}`", module)
        super().generic_visit(node)


def _is_safe_builtin(value: Any) -> bool:
    if value is os.environ or value is os.getenv:
        return True
    return any(value is safe for name, safe in vars(builtins).items() if name not in UNSAFE_BUILTINS)
