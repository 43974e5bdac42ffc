"""Huawei's Ascend."""

import importlib
import os

from trainers.devices.base import Device


class Npu(Device):
    @classmethod
    def initialize(cls, kind: str, index: int, local_world_size: int) -> Device:
        importlib.import_module("torch_npu")  # which makes `npu` a device, and `hccl` a backend
        return super().initialize(kind, index, local_world_size)

    def runtime(self) -> dict[str, str]:
        return {"torch_npu": importlib.import_module("torch_npu").__version__}

    def group_timeout(self, seconds: float) -> float:
        """HCCL has a timeout of its own, which must run out first."""
        return max(seconds, float(os.environ.get("HCCL_EXEC_TIMEOUT", 1836)) + 60)

    def allow_tf32(self, allowed: bool) -> None:
        self.module.matmul.allow_hf32 = allowed
