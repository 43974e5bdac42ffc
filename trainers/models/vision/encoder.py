"""The images of a tree, as the inputs of a language model."""

import functools
import mmap
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers.data.images.image import Image, Images, locate
from trainers.data.tree import Tree
from trainers.kernels import AttentionSpec, attend_densely
from trainers.models.attention import Attend
from trainers.models.vision.processor import ImageProcessor

CACHE_BYTES = 2**29  # of a frozen tower's features, on the host


class PlacedImage(NamedTuple):
    image: Image
    nodes: np.ndarray  # the indices of its tokens in the tree
    path: np.ndarray  # those of all tokens up to its last


class ImageEncoder:
    """Encodes each image of a pass once. A frozen tower's latest features also serve later passes and other roles."""

    def __init__(self, processor: ImageProcessor, is_frozen: bool) -> None:
        self.family = processor.family
        self._processor = processor
        self._is_frozen = is_frozen
        self._cache: OrderedDict[int, Tensor] = OrderedDict()  # by the image's key, with the least recent first
        self._cache_bytes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "ImageEncoder":
        return self  # An engine's copies of a model have the same tower.

    def inputs(
        self, model: Any, embeddings: Tensor, placed: Sequence[PlacedImage], own: slice, always_runs: bool
    ) -> dict[str, Any]:
        """Return the language model's arguments for the tokens `own` of a tree, given their [1, tokens, width].

        `model` is the stock one that has the tower. If that `always_runs`, it does so exactly once, also for no image.
        """
        images = {one.image.key: one.image for one in placed}
        features, zero = self._features(model, images, embeddings, always_runs)
        nodes = np.concatenate([np.zeros(0, int), *(one.nodes for one in placed)])
        own_rows = np.flatnonzero((own.start <= nodes) & (nodes < own.stop))
        own_rows = own_rows[np.argsort(nodes[own_rows])]
        if zero is not None:
            embeddings = embeddings + zero
        if not placed:
            return {"inputs_embeds": embeddings}

        rows, places = torch.from_numpy(np.stack([own_rows, nodes[own_rows] - own.start])).to(embeddings.device)
        all_features = torch.cat([features[one.image.key] for one in placed])  # [images' tokens, kinds, width]
        first, *deeper = all_features.index_select(0, rows).unbind(1)
        inputs: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, places, first[None])}
        if deeper:
            is_image = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool).index_fill_(1, places, True)
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        return inputs

    def _features(
        self, model: Any, images: dict[int, Image], like: Tensor, always_runs: bool
    ) -> tuple[dict[int, Tensor], Tensor | None]:
        """Return each image's [tokens, kinds, width] by its key, and a zero that depends on a tower that trains."""
        features = {}
        for key in images.keys() & self._cache.keys():
            self._cache.move_to_end(key)
            features[key] = self._cache[key].to(like)
        new = [image for key, image in images.items() if key not in features]
        if not (new or always_runs):
            return features, None

        pixels = [self._processor.pixels(image) for image in new] or [self._processor.blank]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._is_frozen):
            encoded = self.family.encode(model, pixels, like.device).to(like.dtype)
        if new:
            for image, own in zip(new, encoded.split([image.tokens for image in new]), strict=True):
                features[image.key] = own
                if self._is_frozen:
                    self._add_to_cache(image.key, own)
        if not encoded.requires_grad:
            return features, None
        return features, 0 * encoded[0].sum()

    def _add_to_cache(self, key: int, features: Tensor) -> None:
        with torch.inference_mode(False):  # The sampler's features are to serve the update too.
            # They get pages of their own. Within the heap, each would split a block that a later pass needs whole.
            pages = torch.frombuffer(mmap.mmap(-1, features.nbytes), dtype=features.dtype)
            self._cache[key] = pages.view(features.shape).copy_(features)
        self._cache_bytes += features.nbytes
        while self._cache_bytes > CACHE_BYTES:
            _, oldest = self._cache.popitem(last=False)
            self._cache_bytes -= oldest.nbytes


def place_images(tree: Tree, images_by_path: Sequence[Images]) -> list[PlacedImage]:
    """Return each image of the tree once, however many sequences share it."""
    placed = {}
    for path, images in zip(tree.paths, images_by_path, strict=True):
        for image, places in locate(tree.tokens[path], images):
            placed[path[places[-1]]] = PlacedImage(image, path[places], path[: places[-1] + 1])
    return list(placed.values())


def grid_positions(tree: Tree, placed: Sequence[PlacedImage]) -> np.ndarray:
    """Return Qwen's positions of time, row and column as [3, tokens]. Text goes on from an image's largest."""
    positions = np.tile(tree.positions, (3, 1))
    for image, nodes, _ in sorted(placed, key=lambda one: one.nodes[0]):
        assert image.grid
        first, last = nodes[[0, -1]]
        positions[:, nodes] = positions[0, first] + np.indices((1, *image.grid)).reshape(3, -1)
        positions[:, last + 1 : tree.ends[last]] -= image.tokens - image.positions
    return positions


def both_ways(attend: Attend, placed: Sequence[PlacedImage], device: torch.device) -> Attend:
    """Return an attention in which an image's tokens also read the later ones of that image, as in Gemma 3."""
    indices = [[torch.from_numpy(array).to(device) for array in (one.nodes, one.path)] for one in placed]
    return functools.partial(_attend_both_ways, attend, indices)


def _attend_both_ways(
    attend: Attend, indices: Sequence[list[Tensor]], query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
) -> Tensor:
    outputs = []
    for nodes, path in indices:
        positions = torch.arange(len(path), device=path.device)
        allowed = positions >= spec.window.first_position(positions[-len(nodes) :, None])
        outputs.append(attend_densely(query[nodes], key[path], value[path], spec, allowed))
    all_nodes = torch.cat([nodes for nodes, _ in indices])
    return attend(query, key, value, spec).index_copy(0, all_nodes, torch.cat(outputs))
