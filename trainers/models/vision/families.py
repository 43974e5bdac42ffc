"""What differs between the families of vision-language models: an image's tokens, and how its tower is called."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.data.images.image import Expansion

Pixels = Mapping[str, Any]  # what the image processor makes of one image


class Family(ABC):
    """Turns a picture into tokens and features. The stock processors do too, but some need torchvision for videos."""

    attends_both_ways = False  # within an image
    has_grid_positions = False

    def __init__(self, config: Any, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.token: str = tokenizer.convert_ids_to_tokens(config.image_token_id)
        self.placeholder = self.token  # what a chat template writes for an image

    def process(self, processor: Any, picture: Any) -> Pixels:
        return processor(images=[picture], return_tensors="pt")

    def check(self, processor: Any, pixels: Pixels) -> None:
        """Raise ValueError if the tower cannot take what the processor makes."""
        side = self.config.vision_config.image_size
        height, width = pixels["pixel_values"].shape[-2:]
        if (height, width) != (side, side):
            raise ValueError(f"its tiles have {width} x {height} pixels, and the tower takes {side} x {side}")

    @abstractmethod
    def expand(self, pixels: Pixels) -> Expansion:
        """Return what takes the place of the image's placeholder in a prompt."""

    @abstractmethod
    def encode(self, model: Any, images: Sequence[Pixels], device: torch.device) -> Tensor:
        """Return the features of all images as [tokens, kinds, width]. The first kind takes the embedding's place."""


class Qwen(Family):
    """A token for each square of patches. Since Qwen3-VL, further features are added after the first layers."""

    has_grid_positions = True

    def check(self, processor: Any, pixels: Pixels) -> None:
        vision = self.config.vision_config
        made = (processor.patch_size, processor.temporal_patch_size, processor.merge_size)
        taken = (vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size)
        if made != taken:
            raise ValueError(f"its patch_size, temporal_patch_size and merge_size are {made}, and the tower's {taken}")

    def expand(self, pixels: Pixels) -> Expansion:
        rows, columns = (pixels["image_grid_thw"][0, 1:] // self.config.vision_config.spatial_merge_size).tolist()
        return Expansion(self.token * (rows * columns), rows * columns, (rows, columns))

    def encode(self, model: Any, images: Sequence[Pixels], device: torch.device) -> Tensor:
        inputs = {name: _joined(images, name, device) for name in ("pixel_values", "image_grid_thw")}
        output = model.get_image_features(**inputs, return_dict=True)
        kinds = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_as_rows(kind) for kind in kinds], dim=1)


class SmolVLM(Family):
    """An image is cut into tiles, which a small copy of the whole follows."""

    def process(self, processor: Any, picture: Any) -> Pixels:
        return processor(images=[[picture]], return_row_col_info=True, return_tensors="pt")

    def expand(self, pixels: Pixels) -> Expansion:
        vision = self.config.vision_config
        tile_tokens = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        rows, columns = (int(pixels[name][0][0]) for name in ("rows", "cols"))
        edge = "<fake_token_around_image>"
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{edge}<row_{row}_col_{column}>{self.token * tile_tokens}"
            text += "\n\n" if row == rows else "\n"
        text += f"{edge}<global-img>{self.token * tile_tokens}{edge}"
        return Expansion(text, (rows * columns + 1) * tile_tokens)

    def encode(self, model: Any, images: Sequence[Pixels], device: torch.device) -> Tensor:
        inputs = {name: _joined(images, name, device, 1) for name in ("pixel_values", "pixel_attention_mask")}
        return _as_rows(model.get_image_features(**inputs, return_dict=True).pooler_output)[:, None]


class Gemma(Family):
    """Every image is scaled to one square."""

    attends_both_ways = True

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.placeholder = tokenizer.convert_ids_to_tokens(config.boi_token_id)

    def process(self, processor: Any, picture: Any) -> Pixels:
        return processor(images=[picture], do_pan_and_scan=False, return_tensors="pt")

    def expand(self, pixels: Pixels) -> Expansion:
        tokens = self.config.mm_tokens_per_image
        end = self.tokenizer.convert_ids_to_tokens(self.config.eoi_token_id)
        return Expansion(f"\n\n{self.placeholder}{self.token * tokens}{end}\n\n", tokens)

    def encode(self, model: Any, images: Sequence[Pixels], device: torch.device) -> Tensor:
        output = model.get_image_features(_joined(images, "pixel_values", device), return_dict=True)
        return _as_rows(output.pooler_output)[:, None]


# By the config's `model_type`.
FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], Qwen),
    **dict.fromkeys(["idefics3", "smolvlm"], SmolVLM),
    "gemma3": Gemma,
}


def _joined(images: Sequence[Pixels], name: str, device: torch.device, dimension: int = 0) -> Tensor:
    return torch.cat([pixels[name] for pixels in images], dimension).to(device)


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return [tokens, width], from one tensor or from one for each image."""
    if not isinstance(features, Tensor):
        features = torch.cat(list(features))
    return features.flatten(0, -2)
