"""A module's state dict in safetensors, read and written one tensor at a time."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainers.config.errors import ConfigError, brief
from trainers.config.inputs import files_of

Form = tuple[torch.Size, torch.dtype]


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters made in this block are on the meta device. Buffers are real, and ties are kept."""

    def empty(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> None:
        if not (parameter.is_meta or torch.nn.parameter.is_lazy(parameter)):
            _refill(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(empty):
        yield


def _refill(parameter: torch.nn.Parameter, value: Tensor) -> None:
    """Setting `data` cannot cross to or from the meta device. It keeps its identity, class and attributes."""
    other = torch.nn.Parameter(value, parameter.requires_grad)
    other.__class__, other.__dict__ = type(parameter), dict(vars(parameter))
    torch.utils.swap_tensors(parameter, other)


class LazyStateDict:
    """Opening it reads no values."""

    def __init__(self, name: str) -> None:
        self._label = f"model.weights={name}"
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for path in (path for path in files_of(name) if path.suffix == ".safetensors"):
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{self._label}: cannot read {path} ({brief(error)}).") from None
            for key in file.keys():  # noqa: SIM118
                if self._files.setdefault(key, path) != path:
                    raise ConfigError(f"{self._label} has {key} in {self._files[key]} and {path}. Name one of them.")
                self._shapes[key] = file.get_slice(key).get_shape()
        if not self._files:
            raise ConfigError(f"{self._label} has no tensors. Give a .safetensors file, or a folder or glob of them.")

    def adopt(self, module: torch.nn.Module, device: torch.device) -> None:
        """Check that it fits a module built `meta_parameters`, which then gets its buffers and stand-ins."""
        state = module.state_dict(keep_vars=True)
        if extra := sorted(self._files.keys() - state.keys()):
            raise ConfigError(f"{self._label} has {extra[0]}, which model.module lacks.")
        keys = {id(tensor): key for key, tensor in state.items() if key in self._files}  # any one of a tie's names
        for name, tensor in [*state.items(), *module.named_parameters()]:
            if id(tensor) not in keys:
                raise ConfigError(f"{self._label} lacks {name}, which model.module has.")
            if (shape := self._shapes[keys[id(tensor)]]) != list(tensor.shape):
                raise ConfigError(f"{self._label}: {name} is {shape}, and model.module's is {list(tensor.shape)}.")
        self._keys = {name: keys[id(parameter)] for name, parameter in module.named_parameters()}
        for buffer in (buffer for buffer in module.buffers() if id(buffer) in keys):
            buffer.copy_(self._read(keys[id(buffer)]))
        for part in (part for part in module.modules() if isinstance(part, torch.nn.RNNBase)):
            part._flat_weight_refs = []  # they would forbid the swap; moving the module makes them anew
        self._dtypes = {name: torch.float32 if p.requires_grad else p.dtype for name, p in module.named_parameters()}
        size = max((parameter.numel() for parameter in module.parameters()), default=0)
        room = {dtype: torch.zeros(size, dtype=dtype, device=device) for dtype in set(self._dtypes.values())}
        for name, parameter in module.named_parameters():
            if parameter.is_floating_point():
                _refill(parameter, room[self._dtypes[name]][: parameter.numel()].view(parameter.shape))
            else:  # engines take these for loaded
                _refill(parameter, self._read(self._keys[name]).to(device, copy=True))

    def read(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._read(key).to(self._dtypes[name])) for name, key in self._keys.items() if name in wanted)

    def _read(self, key: str) -> Tensor:
        # Opened each time, so that what has been read does not stay mapped.
        return safe_open(self._files[key], "pt").get_tensor(key)


def write(path: Path, forms: Mapping[str, Form], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """The tensors may come in any order. The library's own writer wants them all at once."""
    entries = json.loads(save({key: torch.empty(0, dtype=dtype) for key, (_, dtype) in forms.items()})[8:])
    end = 0
    for key in sorted(forms, key=lambda key: -forms[key][1].itemsize):  # so that each is aligned
        shape, dtype = forms[key]
        start, end = end, end + shape.numel() * dtype.itemsize
        entries[key] |= {"shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for key, tensor in tensors:
            file.seek(8 + len(header) + entries[key]["data_offsets"][0])
            file.write(tensor.detach().to("cpu", forms[key][1]).contiguous().view(-1).view(torch.uint8).numpy().data)
