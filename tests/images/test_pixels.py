"""Photos as people have them decode to the picture that a viewer shows."""

import io

import numpy as np
import pytest
from PIL import Image

from areno.data.images.pixels import decode
from areno.errors import InputError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag(right=BLUE):
    """32 x 16, and red on the left."""
    picture = Image.new("RGB", (32, 16), right)
    picture.paste(RED, (0, 0, 16, 16))
    return picture


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def on_its_side(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return saved(flag().transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def see_through():
    picture = flag().convert("RGBA")
    picture.paste((0, 0, 0, 0), (16, 0, 32, 16))
    return saved(picture, "PNG")


GREYS = np.repeat([[64 * 257] * 16 + [192 * 257] * 16], 16, 0).astype(np.uint16)
PALETTE = flag().quantize(2)
FILES = {
    "rotated JPEG": (on_its_side("JPEG"), RED, BLUE),
    "rotated TIFF": (on_its_side("TIFF"), RED, BLUE),
    "rotated WebP": (on_its_side("WEBP"), RED, BLUE),
    "CMYK": (saved(flag().convert("CMYK"), "JPEG"), RED, BLUE),
    "palette": (saved(PALETTE, "PNG"), RED, BLUE),
    "transparent palette": (saved(PALETTE, "GIF", transparency=PALETTE.getpixel((31, 0))), RED, WHITE),
    "alpha": (see_through(), RED, WHITE),
    "16 bits": (saved(Image.fromarray(GREYS), "PNG"), (64,) * 3, (192,) * 3),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_photo_decodes_as_it_looks_and_shrinks_the_same_way_twice(kind):
    content, left, right = FILES[kind]
    for most, size in [(1000, (32, 16)), (128, (16, 8))]:
        picture = decode(content, kind, most)
        assert (picture.mode, picture.size) == ("RGB", size)
        np.testing.assert_allclose([picture.getpixel((1, 4)), picture.getpixel((-2, 4))], [left, right], atol=12)
        assert decode(content, kind, size).tobytes() == picture.tobytes()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_is_no_picture_is_refused():
    whole = saved(Image.effect_noise((64, 64), 50), "JPEG")
    header = bytearray(saved(flag(), "BMP"))
    for side, message in [(10_000, "limit of 80,000,000 pixels"), (60_000, "limit of 80,000,000 pixels")]:
        header[18:26] = side.to_bytes(4, "little") * 2
        with pytest.raises(InputError, match=message):
            decode(bytes(header), "a.bmp", 100)
    for content, message in [
        (whole[: len(whole) // 2], "is damaged"),
        (b"", "none of"),
        (saved(flag(), "EPS"), "none of"),
    ]:
        with pytest.raises(InputError, match=message):
            decode(content, "a.jpg", 100)
