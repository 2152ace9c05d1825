"""Images with transparency, palettes or more than 8 bits, and images that are very large."""

import io
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import refused
from PIL import Image

from netwright.data.datasets.faults import readable
from netwright.data.datasets.sources import open_dataset
from netwright.data.images.decoding import decode
from netwright.data.images.headers import Header
from netwright.data.images.pixels import Pixels, decoding_for, from_array
from netwright.model.opening import open_job
from netwright.spec.data_source import Decoding

STROKE = np.arange(12 * 16).reshape(12, 16) // 16 == 3


def strokes(mask, shade=0):
    return np.dstack([np.full((*mask.shape, 3), shade), 255 * mask]).astype(np.uint8)


def transparent(kind):
    if kind in ("RGBA", "LA"):
        return Image.fromarray(strokes(STROKE)).convert(kind), {}
    image = Image.fromarray(np.uint8(~STROKE))
    if kind == "P":
        image.putpalette([0] * 6)
    return image, {"transparency": 1}


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [*((kind, "png") for kind in ("RGBA", "LA", "P", "L")), ("RGBA", "tif"), ("RGBA", "webp")],
)
def test_transparent_pixels_show_the_background(kind, suffix):
    image, options = transparent(kind)
    image.save(path := Path(f"a.{suffix}"), lossless=True, **options)
    seen = np.atleast_3d(decode(path, Decoding(background=200)))
    assert (seen == np.where(STROKE, 0, 200)[..., None]).all()
    assert decode(path).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_half_transparent_colours_are_blended_upright(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn to the right
    pixels = np.array([[[200, 100, 0, 51], [1, 2, 3, 255]]], np.uint8)
    Image.fromarray(pixels).save(path := Path(f"a.{suffix}"), exif=exif)
    assert decode(path, Decoding()).tolist() == [[[244, 224, 204]], [[1, 2, 3]]]


def test_alpha_that_was_never_filled_in_is_ignored():
    Image.fromarray(np.array([[[9, 8, 7, 0], [1, 2, 3, 0]]], np.uint8)).save("a.png")
    assert decode(Path("a.png"), Decoding()).tolist() == [[[9, 8, 7], [1, 2, 3]]]


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4", "f8"])
def test_deep_values_are_scaled_and_not_rounded(dtype):
    cv2.imwrite("a.tif", values := np.array([[100, 101, 1120, 2140]], dtype))
    decoding = Decoding(integer_range=(100, 1120), float_range=(100, 1120))
    assert decode(Path("a.tif"), decoding).tolist() == [[0, 0.25, 255, 510]]
    assert from_array(values, decoding).tolist() == [[0, 0.25, 255, 510]]


def test_sixteen_bits_with_colour_and_alpha():
    cv2.imwrite("a.png", np.array([[[3, 2, 1, 65535], [3, 2, 1, 0]]], np.uint16))
    seen = decode(Path("a.png"), Decoding(integer_range=(0, 255)))
    assert seen.tolist() == [[[1, 2, 3], [255, 255, 255]]]


def test_missing_floats_become_the_low_end():
    cv2.imwrite("a.tif", np.array([[np.nan, -3.4e38, np.inf, 1]], np.float32))
    assert decode(Path("a.tif"), Decoding()).tolist() == [[0, 0, 0, 255]]
    assert "decoding" in refused(decode, Path("a.tif"))[0].fix


def test_a_job_without_decoding_keeps_the_upper_byte():
    cv2.imwrite("a.png", np.array([[255, 256, 65535]], np.uint16))
    assert decode(Path("a.png")).tolist() == [[0, 1, 255]]


def test_an_array_runs_to_255_unless_the_job_has_a_range_for_its_type():
    for dtype in ("u1", "u2", "f4"):
        seen = from_array(strokes(STROKE, 30).astype(dtype), Decoding())
        assert (seen == np.where(STROKE, 30, 255)[..., None]).all()


@pytest.mark.parametrize(
    ("suffix", "image", "stroke", "ground"),
    [
        ("png", strokes, 0, 255),
        ("png", lambda mask: strokes(mask, 255), 255, 0),
        ("png", lambda mask: np.uint16(30_000 + 9 * mask), 255, 0),
        ("tif", lambda mask: np.float32(1e-7 * mask - 2e-7), 255, 0),
    ],
    ids=["black strokes", "white strokes", "16 bits", "floats"],
)
def test_a_job_from_init_sees_them(cli, suffix, image, stroke, ground):
    for name in ("a", "b"):
        Path("set", name).mkdir(parents=True)
        for number in range(2):
            cv2.imwrite(f"set/{name}/{number}.{suffix}", image(STROKE))
    cli("init set")
    record, _ = open_dataset(open_job(Path("set.yaml"), None).data_sources("val")[0]).sample(0)
    assert record[0] == pytest.approx(np.where(STROKE, stroke, ground), abs=1e-3)


@pytest.mark.parametrize("deep", [lambda x: np.uint16(x) * 257, lambda x: np.float32(x) / 255])
@pytest.mark.parametrize("count", [1, 30])
def test_beside_bytes_an_image_decodes_alike_at_any_depth(deep, count):
    dull = np.array([[90, 139]], np.uint8)
    decoding = decoding_for([Pixels(dull)] * 20 + [Pixels(deep(dull))] * count)
    scene = np.array([[0, 100, 254]], np.uint8)
    cv2.imwrite("a.tif", deep(scene))
    assert decode(Path("a.tif"), decoding) == pytest.approx(scene, abs=1e-4)
    for dtype in ("i8", "f4"):
        assert from_array(scene.astype(dtype), decoding).tolist() == scene.tolist()


def test_scans_of_twelve_bits_keep_their_contrast_beside_a_stray_image_of_bytes():
    images = [Pixels(np.array([[200, 3000]], np.uint16))] * 5 + [Pixels(np.zeros((1, 1), np.uint8))]
    decoding = decoding_for(images)
    assert decoding.integer_range == (0, 4095)
    assert from_array(np.array([[0, 4095]], np.int64), decoding).tolist() == [[0, 255]]


def test_a_large_photograph_is_not_held_to_pillows_limit(recwarn):
    data = cv2.imencode(".jpg", np.zeros((259, 300), np.uint8))[1].tobytes()
    claimed = data.replace(struct.pack(">HH", 259, 300), struct.pack(">HH", 12240, 16320))
    assert Header(claimed).size == (16320, 12240)
    assert not recwarn


def test_a_tiff_that_pillow_has_no_mode_for_has_a_size():
    data = cv2.imencode(".tif", np.zeros((5, 7), np.float64))[1].tobytes()
    assert Header(data).size == (7, 5)


def test_the_end_of_a_thumbnail_is_not_the_end_of_its_jpeg():
    Image.fromarray(strokes(STROKE)[..., 3]).save(file := io.BytesIO(), "jpeg", comment=b"\xff\xd9")
    assert not Header(file.getvalue()).is_unfinished
    assert Header(file.getvalue()[:-4]).is_unfinished


def test_running_out_of_memory_is_no_damage_and_skips_nothing(monkeypatch):
    def exhausted(*_):
        raise cv2.error("error: (-4:Insufficient memory) Failed to allocate 243000000 bytes")

    cv2.imwrite("a.png", np.zeros((2, 2), np.uint8))
    monkeypatch.setattr(cv2, "imdecode", exhausted)
    (found,) = refused(readable, Path("list"), lambda _: decode(Path("a.png")), 1, [])
    assert (found.code, found.file) == ("out-of-memory", "a.png")
