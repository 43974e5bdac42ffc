"""A module's state dict in safetensors, read and written one tensor at a time."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainers.config.errors import ConfigError, brief
from trainers.config.files import files_of

LENGTH_BYTES = 8  # A safetensors file begins with the length of its JSON header, in this many bytes.


class TensorSpec(NamedTuple):
    """What a file's header says of a tensor."""

    shape: torch.Size
    dtype: torch.dtype


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Put the parameters that are made in this block on the meta device. Buffers are real, and ties are kept."""

    def move_to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if not parameter.is_meta and not torch.nn.parameter.is_lazy(parameter):
            _set_data(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(move_to_meta):
        yield


class LazyStateDict:
    """The tensors of model.weights, which is a file, a folder or a glob. Opening it reads no values."""

    def __init__(self, name: str) -> None:
        self._label = f"model.weights={name}"
        self._paths: dict[str, Path] = {}  # by key
        self._shapes: dict[str, list[int]] = {}  # by key
        self._keys: dict[str, str] = {}  # by the name of each of the module's parameters
        self._dtypes: dict[str, torch.dtype] = {}  # likewise
        for path in files_of(name):
            if path.suffix == ".safetensors":
                self._add_file(path)
        if not self._paths:
            raise ConfigError(f"{self._label} has no tensors. Give a .safetensors file, or a folder or glob of them.")

    def prepare_module(self, module: torch.nn.Module, device: torch.device) -> None:
        """Check that the tensors fit a module that was built under `meta_parameters`.

        Then load its buffers, and make its parameters placeholders on the device, whose values `read` gives.
        """
        key_by_id = self._match_keys(module)
        for buffer in module.buffers():
            if id(buffer) in key_by_id:
                buffer.copy_(self._read_tensor(key_by_id[id(buffer)]))
        for name, parameter in module.named_parameters():
            self._keys[name] = key_by_id[id(parameter)]
            self._dtypes[name] = torch.float32 if parameter.requires_grad else parameter.dtype
        self._make_placeholders(module, device)

    def read(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the values of the wanted parameters of the prepared module."""
        for name, key in self._keys.items():
            if name in wanted:
                yield name, self._read_tensor(key).to(self._dtypes[name])

    def _add_file(self, path: Path) -> None:
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{self._label}: cannot read {path} ({brief(error)}).") from None
        for key in file.keys():  # noqa: SIM118
            if self._paths.setdefault(key, path) != path:
                raise ConfigError(f"{self._label} has {key} in {self._paths[key]} and {path}. Name one of them.")
            self._shapes[key] = file.get_slice(key).get_shape()

    def _match_keys(self, module: torch.nn.Module) -> dict[int, str]:
        """Return the key of each of the module's tensors, by its id. Any one of a tied tensor's names will do."""
        state = module.state_dict(keep_vars=True)
        unexpected = self._paths.keys() - state.keys()
        if unexpected:
            raise ConfigError(f"{self._label} has {min(unexpected)}, which model.module lacks.")
        key_by_id = {id(tensor): key for key, tensor in state.items() if key in self._paths}
        for name, tensor in [*state.items(), *module.named_parameters()]:
            if id(tensor) not in key_by_id:
                raise ConfigError(f"{self._label} lacks {name}, which model.module has.")
            shape = self._shapes[key_by_id[id(tensor)]]
            if shape != list(tensor.shape):
                raise ConfigError(f"{self._label}: {name} is {shape}, and model.module's is {list(tensor.shape)}.")
        return key_by_id

    def _make_placeholders(self, module: torch.nn.Module, device: torch.device) -> None:
        """Make the parameters of each dtype views of one tensor of zeros."""
        for part in module.modules():
            if isinstance(part, torch.nn.RNNBase):
                part._flat_weight_refs = []  # They would forbid the swap. Moving the module makes them anew.
        largest = max((parameter.numel() for parameter in module.parameters()), default=0)
        zeros = {dtype: torch.zeros(largest, dtype=dtype, device=device) for dtype in set(self._dtypes.values())}
        for name, parameter in module.named_parameters():
            if parameter.is_floating_point():
                value = zeros[self._dtypes[name]][: parameter.numel()].view(parameter.shape)
            else:  # Engines take these to be loaded already.
                value = self._read_tensor(self._keys[name]).to(device, copy=True)
            _set_data(parameter, value)

    def _read_tensor(self, key: str) -> Tensor:
        # The file is opened each time, so that what has been read does not stay mapped.
        return safe_open(self._paths[key], "pt").get_tensor(key)


def write(
    path: Path,
    specs: Mapping[str, TensorSpec],
    tensors: Iterable[tuple[str, Tensor]],
    metadata: dict[str, str] | None = None,
) -> None:
    """Write tensors that come one at a time, in any order. The library's own writer wants them all at once."""
    empty_file = save({key: torch.empty(0, dtype=spec.dtype) for key, spec in specs.items()}, metadata)
    entries = json.loads(empty_file[LENGTH_BYTES:])  # They have the library's names for the dtypes.
    offset = 0
    widest_first = sorted(specs, key=lambda key: -specs[key].dtype.itemsize)  # so that each is aligned
    for key in widest_first:
        shape, dtype = specs[key]
        end = offset + shape.numel() * dtype.itemsize
        entries[key] |= {"shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    with path.open("wb") as file:
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        data_start = file.tell()
        for key, tensor in tensors:
            flat = tensor.detach().to("cpu", specs[key].dtype).contiguous().view(-1)
            file.seek(data_start + entries[key]["data_offsets"][0])
            file.write(flat.view(torch.uint8).numpy().data)


def _set_data(parameter: torch.nn.Parameter, value: Tensor) -> None:
    """Set `parameter.data`, also to or from the meta device. The parameter keeps its identity, class and attributes."""
    replacement = torch.nn.Parameter(value, parameter.requires_grad)
    replacement.__class__ = type(parameter)
    replacement.__dict__ = dict(vars(parameter))
    torch.utils.swap_tensors(parameter, replacement)
