"""Huawei's Ascend."""

import importlib
import os

from trainers.devices.base import Device

HCCL_DEFAULT_TIMEOUT_SECONDS = 1836


class Npu(Device):
    """An NPU that torch drives through torch_npu."""

    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> Device:
        importlib.import_module("torch_npu")  # It registers the device `npu` and the backend `hccl`.
        return super().initialize(kind, index, local_world_size)

    def runtime(self) -> dict[str, str]:
        return {"torch_npu": importlib.import_module("torch_npu").__version__}

    def group_timeout(self, seconds: float) -> float:
        # HCCL has a timeout of its own, which must run out first.
        hccl_seconds = float(os.environ.get("HCCL_EXEC_TIMEOUT", HCCL_DEFAULT_TIMEOUT_SECONDS))
        return max(seconds, hccl_seconds + 60)

    def allow_tf32(self, allowed: bool) -> None:
        self.module.matmul.allow_hf32 = allowed
