import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from ipu.data import find_photos, make_example, read_photo, write_tfrecords
from ipu.errors import DataError
from support.detection_files import encoded

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, axis=2)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(Image.fromarray(PIXELS)))


@pytest.mark.parametrize(
    "image, format, expected",
    [
        (Image.fromarray(PIXELS), "BMP", PIXELS),
        (Image.fromarray(PIXELS).convert("RGBA"), "PNG", PIXELS),
        (
            Image.frombytes("CMYK", (9, 6), np.dstack([255 - PIXELS, 0 * GREY[..., 0]]).tobytes()),
            "TIFF",
            PIXELS,
        ),
        (Image.fromarray(GREY[..., 0]), "PNG", GREY),
        (Image.fromarray(GREY[..., 0]).convert("P"), "GIF", GREY),
        (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "PNG", GREY),
        (Image.fromarray(GREY[..., 0].astype(np.int32) * 257), "TIFF", GREY),
        (Image.fromarray(GREY[..., 0] / np.float32(255)), "TIFF", GREY),
        (Image.new("LA", (9, 6), (7, 0)), "PNG", np.full_like(PIXELS, 255)),
    ],
)
def test_every_colour_mode_becomes_rgb(image, format, expected):
    pixels = read_photo(encoded(image, format))
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, expected)


def test_cmyk_jpeg_is_not_inverted():
    pixels = read_photo(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    np.testing.assert_allclose(pixels[0, 0], [255, 0, 0], atol=2)


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
@pytest.mark.parametrize("orientation, turns", [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_can_be_switched_off(format, orientation, turns):
    content = encoded(Image.fromarray(PIXELS), format, orientation, lossless=True)
    np.testing.assert_array_equal(read_photo(content), np.rot90(PIXELS, turns))
    np.testing.assert_array_equal(read_photo(content, rotate=False), PIXELS)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_all_eight_orientations_agree_with_pillow(format, orientation):
    content = encoded(PIXELS, format, orientation)
    np.testing.assert_array_equal(read_photo(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def huge_png():
    content = encoded(Image.fromarray(PIXELS))
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (encoded(Image.fromarray(np.tile(PIXELS, (20, 20, 1))), "JPEG")[:-900], "truncated"),
        (huge_png(), "too large"),
    ],
    ids=["empty", "postscript", "truncated", "huge"],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (tmp_path / "bad é.jpg").write_bytes(content)
    with pytest.raises(DataError, match=f"bad é.jpg.*{cause}"):
        read_photo(tmp_path / "bad é.jpg")


def test_a_folder_is_listed_recursively_and_each_file_once(tmp_path):
    touch(tmp_path, "b.JPG", "a é.png", "sub/b.JPG", "notes.txt", "._b.JPG", ".cache/c.png", "out/b.JPG")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "link.jpg").symlink_to(tmp_path / "b.JPG")
    photos = find_photos([tmp_path, tmp_path / "b.JPG", tmp_path / "sub"], exclude=[tmp_path / "out"])
    assert [photo.name for photo in photos] == ["a é.png", "b.JPG", "sub/b.JPG"]
    assert photos.total == 3


def test_names_differ_across_folders_and_never_climb(tmp_path, monkeypatch):
    touch(tmp_path, "x/cat.jpg", "y/cat.jpg")
    monkeypatch.chdir(tmp_path / "x")
    assert [photo.name for photo in find_photos(["cat.jpg", "../y"])] == ["x/cat.jpg", "y/cat.jpg"]


def test_a_missing_file_fails_alone(tmp_path):
    touch(tmp_path, "a.png")
    missing, present = find_photos([tmp_path / "gone.png", tmp_path / "a.png"])
    np.testing.assert_array_equal(present.read(), PIXELS)
    with pytest.raises(DataError, match="gone.png.*No such file"):
        missing.read()


def test_an_empty_listing_is_an_error(tmp_path):
    with pytest.raises(DataError, match="No photographs"):
        find_photos([tmp_path])


def test_the_key_follows_the_content_not_the_spelling(tmp_path, monkeypatch):
    touch(tmp_path, "a.png")
    monkeypatch.chdir(tmp_path)
    (before,), (respelled,) = find_photos([tmp_path]), find_photos(["a.png"])
    os.utime("a.png", (0, 0))
    (after,) = find_photos(["."])
    assert before.key == respelled.key != after.key


def picture_record(source_id):
    return make_example({"image/encoded": encoded(PIXELS, orientation=6), "image/source_id": source_id})


def test_records_are_listed_beside_files(tmp_path):
    touch(tmp_path, "a.png")
    write_tfrecords(tmp_path / "val.gz", map(picture_record, ["42", "042", ""]))
    for photos in (find_photos(tmp_path), find_photos([tmp_path / "*"])):
        assert photos.total is None
        assert [photo.name for photo in photos] == ["a.png", "val.gz/000000", "val.gz/000001", "val.gz/000002"]
        assert [photo.image_id for photo in photos] == [None, 42, "042", None]
        assert len({photo.key for photo in photos}) == 4
        np.testing.assert_array_equal([photo.read() for photo in photos], [PIXELS] * 4)


def test_damaged_records_are_reported_and_the_rest_is_kept(tmp_path):
    path = tmp_path / "a.tfrecord"
    write_tfrecords(path, [b"\xff", make_example({"image/encoded": "?"}), picture_record("1"), picture_record("2")])
    path.write_bytes(path.read_bytes()[:-3])
    touch(tmp_path, "z.png")
    no_example, no_picture, good, cut, later = find_photos(tmp_path)
    np.testing.assert_array_equal([good.read(), later.read()], [PIXELS] * 2)
    for photo, message in [(no_example, "0 .*tf.Example"), (no_picture, "1 .*picture"), (cut, "3 .*truncated")]:
        with pytest.raises(DataError, match=f"a.tfrecord, record {message}"):
            photo.read()
