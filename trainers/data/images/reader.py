"""Gives rows their images, checked and counted in tokens, and stores those in a table."""

import dataclasses
import functools
import hashlib
import json
import os
import unicodedata
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from trainers.config.errors import ConfigError, brief
from trainers.data.cache import Cache
from trainers.data.images import decoding
from trainers.data.images.cells import Reference, find_images
from trainers.data.images.image import Image, Images, ImageTokens
from trainers.data.row import Row
from trainers.data.sources.source import Source

FETCH_SECONDS = 30

_PAIR = pa.list_(pa.int32())
_STORED = {"source": pa.large_binary(), "is_path": pa.bool_(), "key": pa.int64(), "size": _PAIR, "grid": _PAIR}
FIELDS = {
    "images": pa.list_(pa.struct(_STORED | {"token_id": pa.int32(), "tokens": pa.int32()})),
    "image_count": pa.int32(),
    "image_digest": pa.int64(),
}


@dataclasses.dataclass(frozen=True)
class ImageReader:
    """Each image is decoded once here, so that a broken one is found before training. No pixels are kept."""

    tokens: ImageTokens
    may_fetch: bool  # data.fetch_images
    has_tasks: bool  # for an agent or an environment

    def attach(self, row: Row) -> Row:
        """Return the row with its `images`. Their column then has a path, or a short name, for each."""
        references, columns, own_column = find_images(row, self.has_tasks)
        if not references:
            return row
        images = [self._read(reference, row) for reference in references]
        if own_column:
            names = [one.source if isinstance(one.source, str) else f"bytes {-one.key:x}" for one in images]
            columns[own_column] = names if isinstance(row.columns[own_column], list) or names[1:] else names[0]
        return dataclasses.replace(row, columns=columns, images=images)

    def key(self, source: Source, cache: Cache) -> Any:
        """Return JSON that changes with the model's tokens for images, and whenever one of the files is touched."""

        def list_files(path: Path) -> None:
            path.write_text(json.dumps(sorted(set(_files_of(source, self.has_tasks)))))

        digest = hashlib.sha256()
        folders = [str(folder.resolve()) for folder, _ in source.read_parts() if folder]
        listed = cache.file("image-files", [source.key, folders, self.has_tasks], list_files)
        for file in map(Path, json.loads(listed.read_bytes())):
            status = file.stat() if os.access(file, os.R_OK) else None
            digest.update(ascii([os.path.realpath(file), status and (status.st_size, status.st_mtime_ns)]).encode())
        return [self.tokens.key(), self.may_fetch, self.has_tasks, digest.hexdigest()]

    def _read(self, reference: Reference, row: Row) -> Image:
        source: str | bytes = reference
        if isinstance(reference, str):
            source = self._download(reference, row) if _is_url(reference) else _resolved(reference, row)
        size = decoding.decode(source, row.origin).size
        try:
            _, tokens, grid = self.tokens.expand(size)
        except ValueError as error:
            raise ConfigError(
                f"{row.origin}: the model cannot take an image of {size[0]} x {size[1]} pixels ({brief(error)})."
            ) from None
        digest = hashlib.sha256(Path(source).read_bytes() if isinstance(source, str) else source).digest()
        key = -1 - (int.from_bytes(digest[:8]) >> 1)
        return Image(source, row.origin, key, size, self.tokens.token_id, tokens, grid)

    def _download(self, url: str, row: Row) -> bytes:
        if not (url.lower().startswith("data:") or self.may_fetch):
            raise ConfigError(
                f"{row.origin} has a URL for an image. Download it and give its path, or set data.fetch_images=true."
            )
        try:
            with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
                return response.read(decoding.MAX_BYTES + 1)
        except Exception as error:  # The network and the protocol each have errors of their own.
            raise ConfigError(f"{row.origin}: an image's URL cannot be read ({brief(error)}).") from None


def as_fields(images: Images) -> dict[str, Any]:
    """Return what a table's record has of a row's images."""
    stored = [
        image._asdict() | {"source": os.fsencode(image.source), "is_path": isinstance(image.source, str)}
        for image in images
    ]
    digest = functools.reduce(lambda so_far, image: (31 * so_far + image.key) % 2**63, images, 0)
    return {"images": stored, "image_count": len(images), "image_digest": digest}


def stored_images(record: Mapping[str, Any]) -> Images:
    return _StoredImages(record) if record.get("image_count") else ()


class _StoredImages(Sequence[Image]):
    """A record's images. Their bytes leave the table only on a rank that uses them."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._record = record

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        return self._images[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._images,)  # The table's file does not travel with a sample.

    @functools.cached_property
    def _images(self) -> list[Image]:
        images = []
        for one in self._record["images"]:
            source = os.fsdecode(one["source"]) if one["is_path"] else one["source"]
            size = tuple(one["size"])
            grid = one["grid"] and tuple(one["grid"])
            images.append(Image(source, self._record["origin"], one["key"], size, one["token_id"], one["tokens"], grid))
        return images


def _is_url(reference: str) -> bool:
    return reference[:8].lower().startswith(("data:", "http://", "https://"))


def _spellings(reference: str) -> list[str]:
    """Return the path as it is written, and then as it may be meant if it was typed, or saved on Windows or a Mac."""
    written = reference.removeprefix("file://")
    plain = written.strip().replace("\\", "/")
    return list(dict.fromkeys([written, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]))


def _path_of(reference: str, row: Row) -> Path:
    """Return the absolute path, with its links, since those may later lead elsewhere."""
    paths = [Path(row.folder or "", Path(name).expanduser()).absolute() for name in _spellings(reference)]
    return next(filter(os.path.isfile, paths), paths[0])


def _resolved(reference: str, row: Row) -> str:
    try:
        path = _path_of(reference, row).resolve()
    except (ValueError, OSError, RuntimeError):
        raise ConfigError(f"{row.origin}: the image {reference!r:.80} is no path. Correct the row.") from None
    # Others have written the rows of a hub data set, so those may name only what has been downloaded with them.
    downloads = (HF_HOME, HF_HUB_CACHE, os.environ.get("HF_DATASETS_CACHE") or HF_HOME)
    if not (row.folder or any(path.is_relative_to(Path(folder).resolve()) for folder in downloads)):
        raise ConfigError(
            f"{row.origin} names the image {reference!r:.80}, which the data set does not hold. Download the images, "
            "and give rows with their paths as data=file."
        )
    return str(path)


def _files_of(source: Source, has_tasks: bool) -> Iterator[str]:
    for row in source.rows():
        for reference in find_images(row, has_tasks).references:
            if isinstance(reference, str) and not _is_url(reference):
                _resolved(reference, row)  # It refuses what may not be looked at.
                yield str(_path_of(reference, row))
