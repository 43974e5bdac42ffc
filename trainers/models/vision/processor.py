"""A model's image processor: how many tokens an image becomes, and its pixels as the tower takes them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image as pillow
from transformers import AutoImageProcessor

from trainers.config.errors import ConfigError, brief
from trainers.data.images import decoding
from trainers.data.images.image import Expansion, Image
from trainers.models.hf.files import ModelFiles
from trainers.models.vision.families import FAMILIES, Pixels

BLANK_SIZE = (64, 64)
_FILES = ("preprocessor_config.json", "processor_config.json")


class ImageProcessor:
    """The `ImageTokens` of a model. Its files are read only once there is an image."""

    def __init__(self, files: ModelFiles, config: Any, tokenizer: Any, overrides: Mapping[str, Any]) -> None:
        self.family = FAMILIES[config.model_type](config, tokenizer)
        self.placeholder = self.family.placeholder
        self.token = self.family.token
        self.token_id: int = config.image_token_id
        self._files = files
        self._overrides = overrides
        self._expansions: dict[tuple[int, int], Expansion] = {}

    def key(self) -> Any:
        stored = [(self._files.folder / name).read_text() for name in _FILES if self._files.has(name)]
        return [stored, self._overrides, self.family.config.to_json_string()]

    def expand(self, size: tuple[int, int]) -> Expansion:
        if size not in self._expansions:
            self._expansions[size] = self.family.expand(self._process(pillow.new("RGB", size)))
        return self._expansions[size]

    def serves(self, config: Any) -> bool:
        """Return whether a model of that config, such as a teacher, takes an image as the same tokens."""
        if FAMILIES.get(config.model_type) is not type(self.family):
            return False
        other = type(self.family)(config, self.family.tokenizer)
        has_same_patches = config.vision_config.patch_size == self.family.config.vision_config.patch_size
        return has_same_patches and other.expand(self.blank) == self.family.expand(self.blank)

    def pixels(self, image: Image) -> Pixels:
        picture = decoding.decode(image.source, image.origin)
        if picture.size != image.size:
            raise ConfigError(f"{image.origin}: the image {image.source!s:.200} has changed. Run the command again.")
        return self._process(picture)

    @functools.cached_property
    def blank(self) -> Pixels:
        """The pixels of a small image that nothing reads."""
        return self._process(pillow.new("RGB", BLANK_SIZE))

    def save_overrides(self, folder: Path) -> None:
        """Change the processor's files in an export, so that it treats images as the run did."""
        if not self._overrides:
            return
        self._stock.save_pretrained(folder)
        whole = folder / "processor_config.json"  # A processor prefers the settings that it has there.
        settings = json.loads(whole.read_bytes()) if whole.exists() else {}
        if "image_processor" in settings:
            settings["image_processor"] = json.loads(self._stock.to_json_string())
            whole.write_text(json.dumps(settings, indent=2))

    def _process(self, picture: pillow.Image) -> Pixels:
        return self.family.process(self._stock, picture)

    @functools.cached_property
    def _stock(self) -> Any:
        try:
            stock = AutoImageProcessor.from_pretrained(self._files.folder)
        except Exception as error:  # Missing and damaged files surface as many types.
            raise ConfigError(f"{self._files.label} has no usable image processor ({brief(error)}).") from error
        known = sorted({*stock.valid_kwargs.__annotations__} & {*stock.to_dict(), "min_pixels", "max_pixels"})
        for name in self._overrides:
            if name not in known:
                raise ConfigError(f"model.image_processor.{name} is unknown. Choose from {', '.join(known)}.")
        try:
            if self._overrides:
                stock = AutoImageProcessor.from_pretrained(self._files.folder, **self._overrides)
            self.family.check(stock, self.family.process(stock, pillow.new("RGB", BLANK_SIZE)))
        except Exception as error:
            raise ConfigError(f"The image processor fails ({brief(error)}). Check model.image_processor.") from error
        return stock
