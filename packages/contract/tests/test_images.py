"""Images as cameras and editors save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from modelkiln.contract import DamagedFileError, InputError, LimitError, UnsupportedError, progress
from modelkiln.contract.images import load_image, normalise

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., 0]
AS_RGB = np.dstack([GREY] * 3)
ORIENTATION = 0x0112


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def pixels(source):
    image = load_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)


def test_every_kind_of_source_gives_the_same_pixels(tmp_path, monkeypatch):
    data, path = saved(RGB), tmp_path / "my phöto.jpg"  # the content decides, not the name
    path.write_bytes(data)
    monkeypatch.setenv("HOME", str(tmp_path))
    sources = [path, str(path), f"~/{path.name}", data, bytearray(data), Image.fromarray(RGB)]
    sources += [RGB, RGB / 255, RGB.astype(np.uint16) * 257, np.asfortranarray(RGB)]
    for source in sources:
        assert np.array_equal(pixels(source), RGB)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        *enumerate([RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]], 1),
        *enumerate(
            [RGB.swapaxes(0, 1), np.rot90(RGB), np.rot90(RGB)[:, ::-1], np.rot90(RGB, -1)], 5
        ),
    ],
)
def test_a_rotated_photo_is_turned_upright_once(kind, orientation, stored):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    data = saved(stored, kind, exif=exif, lossless=True)
    for source in (data, Image.open(io.BytesIO(data)), load_image(data)):
        assert np.array_equal(pixels(source), RGB)


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_turning():
    tags = struct.pack("<HHII", ORIENTATION, 3, 1, 6)
    tags += struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution, as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert np.array_equal(pixels(saved(np.rot90(RGB), exif=exif)), RGB)


def test_greyscale_at_any_depth():
    deep = GREY.astype(np.uint16) * 256 + 99
    floats = (GREY / 255).astype(np.float32)
    files = [saved(GREY), saved(deep), saved(deep, "TIFF"), saved(floats, "TIFF")]
    for source in (*files, GREY, GREY[..., None], Image.fromarray(deep.astype(np.int32))):
        assert np.array_equal(pixels(source), AS_RGB)
    assert np.array_equal(pixels(saved(GREY > 127)), (AS_RGB > 127) * 255)


def test_what_is_transparent_lies_on_white():
    alpha = RGB[..., 1:2]
    for colour, source in ((RGB, np.dstack([RGB, alpha])), (AS_RGB, np.dstack([GREY, alpha]))):
        expected = colour * (alpha / 255) + (255 - alpha)
        assert np.abs(pixels(saved(source)) - expected).max() < 1
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette([9, 8, 7, 6, 5, 4, 3, 2, 1])
    assert pixels(saved(palette)).tolist() == [[[9, 8, 7], [6, 5, 4], [3, 2, 1]]]
    assert pixels(saved(palette, transparency=1)).tolist() == [[[9, 8, 7], [255] * 3, [3, 2, 1]]]
    deep = saved(np.array([[512, 513]], np.uint16), transparency=513)
    assert pixels(deep).tolist() == [[[2] * 3, [255] * 3]]


def test_cmyk():
    assert np.array_equal(pixels(saved(Image.fromarray(RGB).convert("CMYK"), "TIFF")), RGB)


def test_an_animation_gives_its_first_frame_and_says_so(capsys):
    data = saved(RGB, save_all=True, append_images=[Image.fromarray(~RGB)])
    with progress.shown():
        assert np.array_equal(pixels(data), RGB)
    assert "Only the first" in capsys.readouterr().err


def claiming(side):
    """A small PNG whose header says that it is huge."""
    data = saved(RGB)
    header = b"IHDR" + struct.pack(">2I", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "kind", "reason"),
    [
        (b"", DamagedFileError, "not an image"),
        (b"<html>Not found</html>", DamagedFileError, "not an image"),
        (b"version https://git-lfs.github.com/spec/v1\n", DamagedFileError, "LFS pointer"),
        (saved(RGB)[:100], DamagedFileError, "truncated or damaged"),
        (saved(np.tile(RGB, (9, 9, 1)), "JPEG")[:1500], DamagedFileError, "truncated or damaged"),
        (claiming(12000), LimitError, "12,000 x 12,000, over the limit"),
        (claiming(60000), LimitError, "over the limit"),
        (saved(RGB, "EPS"), UnsupportedError, "PostScript"),
        (saved(GREY.astype(np.float32), "TIFF"), InputError, "outside 0 to 1"),
        (saved(GREY.astype(np.int32) - 99, "TIFF"), InputError, "outside 0 to 65,535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, data, kind, reason):
    (tmp_path / "photo.png").write_bytes(data)
    with pytest.raises(kind, match=rf"photo\.png.*{reason}"):
        load_image(tmp_path / "photo.png")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("no/such.jpg", r"no/such\.jpg.*No such file"),
        (".", "directory"),
        ("a\0b", "null"),
        ("file:///photo.jpg", "is a URL"),
        ("data:image/png;base64,AAAA", "is a URL"),
        (7, "not of type int"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (RGB.transpose(2, 0, 1), r"shape \[3, 6, 10\]"),
        (RGB.astype(np.int64), "holds int64"),
        (RGB.astype(np.float32), "outside 0 to 1"),
        (np.full((2, 2), np.nan), "nan"),
    ],
)
def test_a_bad_source_is_refused(source, reason):
    with pytest.raises(InputError, match=reason):
        load_image(source)


def test_normalising_is_by_channel():
    mean, std = (0.1, 0.5, 0.7), (0.2, 0.3, 2.0)
    found = normalise(Image.fromarray(RGB), 1 / 255, mean, std)
    assert found.dtype == np.float32
    assert np.allclose(found, ((RGB / 255 - mean) / std).transpose(2, 0, 1), atol=1e-6)
