"""An image's file as pixels, within limits."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image as pillow
from PIL import ImageOps

from trainers.config.errors import ConfigError, brief
from trainers.data.images.image import Image, Images

MAX_PIXELS = 2**26
MAX_BYTES = 2**27
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Some of Pillow's others start a program.
THUMBNAIL_PIXELS = 192  # on the longer side


def decode(source: str | bytes, origin: str) -> pillow.Image:
    with _opened(source, origin) as stored:
        return as_shown(stored)


def as_shown(stored: pillow.Image) -> pillow.Image:
    """Return the picture upright and in RGB, with white behind what is transparent."""
    if stored.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, which do not say how bright they are")
    picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I;16"):  # A conversion would clip it, and leave nearly all of it white.
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def thumbnail(image: Image, longest_side: int = THUMBNAIL_PIXELS) -> pillow.Image:
    picture = decode(image.source, image.origin)
    picture.thumbnail((longest_side, longest_side))
    return picture


def pictures_of(images: Images) -> list[str]:
    """Return small copies for a page."""
    return [as_data_url(thumbnail(image), "JPEG") for image in images]


def as_data_url(picture: pillow.Image, file_format: str) -> str:
    file = io.BytesIO()
    picture.save(file, file_format)
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


@contextlib.contextmanager
def _opened(source: str | bytes, origin: str) -> Iterator[pillow.Image]:
    """Give the image undecoded. Whatever fails within the block is blamed on it."""
    subject = f"{origin}: the image {source:.300}" if isinstance(source, str) else f"{origin}: an image"
    try:
        if isinstance(source, str) and not Path(source).is_file():
            raise ConfigError(f"{subject} is no file. A path is relative to the file of rows. Correct the row.")
        if (Path(source).stat().st_size if isinstance(source, str) else len(source)) > MAX_BYTES:
            raise ConfigError(f"{subject} has over {MAX_BYTES >> 20} MiB. Scale it down.")
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            stored = pillow.open(source if isinstance(source, str) else io.BytesIO(source), formats=FORMATS)
        with stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            yield stored
    except pillow.DecompressionBombError:
        raise ConfigError(f"{subject} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except pillow.UnidentifiedImageError:
        raise ConfigError(f"{subject} is none of {', '.join(FORMATS)}. Convert it, or remove the row.") from None
    except ConfigError:
        raise
    except Exception as error:  # A damaged file surfaces as many types.
        raise ConfigError(f"{subject} cannot be read ({brief(error)}). Replace it, or remove the row.") from None
