"""An image file as the picture that a viewer shows: upright, in 8-bit RGB, and on white where it is transparent."""

import base64
import io
import math
from typing import Any

import numpy as np

from areno.errors import InputError

MOST_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""pillow knows more, but hands some of those to other programs."""
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_THUMBNAIL = 320


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError("images need pillow, which is areno's extra `vision`: pip install pillow") from None
    return Image


def decode(content: bytes, name: str, size: tuple[int, int] | int) -> Any:
    """The picture at this size, or shrunk to at most this many pixels. Of an animation, the first frame."""
    library = pillow()
    library.init()
    too_large = f"the image {name} has more than the limit of {MOST_PIXELS:,} pixels. Shrink it."
    try:
        picture = library.open(io.BytesIO(content), formats=[kind for kind in _FORMATS if kind in library.OPEN])
        if math.prod(picture.size) > MOST_PIXELS:
            raise InputError(too_large)
        return _as_shown(picture, size)
    except InputError:
        raise
    except library.DecompressionBombError:
        raise InputError(too_large) from None
    except library.UnidentifiedImageError:
        raise InputError(f"the image {name} is in none of the formats {', '.join(_FORMATS)}, or is damaged.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"the image {name} is damaged: {error}.") from None


def data_uri(picture: Any, kind: str = "png") -> str:
    file = io.BytesIO()
    picture.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnail(content: bytes, name: str) -> str:
    return data_uri(decode(content, name, _THUMBNAIL**2), "jpeg")


def as_data_uri(picture: Any) -> str:
    """Of one of pillow's images, without loss."""
    return data_uri(_as_shown(picture.copy(), MOST_PIXELS))


def _as_shown(picture: Any, size: tuple[int, int] | int) -> Any:
    from PIL import ImageOps

    turn = -1 if picture.getexif().get(_ORIENTATION) in _ON_ITS_SIDE and picture.format != "TIFF" else 1
    if isinstance(size, int):
        width, height = picture.size[::turn]  # pillow gives a TIFF's size upright already
        scale = min(math.sqrt(size / (width * height)), 1)
        size = max(int(width * scale), 1), max(int(height * scale), 1)
    picture.draft(None, size[::turn])  # a JPEG decodes several times faster at a half, a quarter or an eighth
    picture = _rgb(ImageOps.exif_transpose(picture))
    return picture if picture.size == size else picture.resize(size, pillow().Resampling.LANCZOS)


def _rgb(picture: Any) -> Any:
    library = pillow()
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        levels = np.asarray(picture, np.float32) * (255 if picture.mode == "F" else 255 / 65535)
        picture = library.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        from PIL import ImageCms

        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        if inks.profile.xcolor_space == "CMYK":
            return ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB")
    if picture.has_transparency_data:
        picture = library.alpha_composite(library.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
