import hashlib
import json

import numpy as np
import pytest
from PIL import Image

import ipu
from ipu.data import TfExampleDecoder, make_example, read_tfrecords, write_tfrecords
from ipu.data.decoder import BOX_KEYS, hashed_source_id
from ipu.errors import DataError
from support.detection_files import HEIGHT, WIDTH, encoded, pixels

MODES = ["default", "coco91_to_80", "include_mask", "include_mask_binarize", "regenerate_source_id"]
# Upstream's missing areas use the stored size: -1 if absent, and doubled in `wrong_size`. It is 69 x 89.
AREA_FACTORS = {"no_size_no_area": 69 * 89, "no_height_no_area": -69, "wrong_size": 1 / 4}


@pytest.fixture(scope="module")
def recorded(golden):
    return json.loads((golden / "tfrecord/decoded.json").read_text())


def digest(content):
    return hashlib.sha256(content).hexdigest()


def assert_matches(decoded, expected, area_factor):
    for key in ("source_id", "height", "width"):
        assert decoded[key] == expected[key]
    assert list(decoded["image"].shape) == expected["image_shape"]
    assert digest(decoded["image"].tobytes()) == expected.get("accurate_dct_sha256", expected["image_sha256"])
    assert decoded["groundtruth_classes"].tolist() == expected["groundtruth_classes"]
    assert decoded["groundtruth_is_crowd"].tolist() == expected["groundtruth_is_crowd"]
    np.testing.assert_allclose(decoded["groundtruth_boxes"], np.reshape(expected["groundtruth_boxes"], (-1, 4)), 1e-6)
    np.testing.assert_allclose(
        decoded["groundtruth_area"], np.multiply(expected["groundtruth_area"], area_factor), 1e-5
    )
    assert ("groundtruth_instance_masks" in decoded) == ("masks_shape" in expected)
    if "masks_shape" in expected:
        masks = decoded["groundtruth_instance_masks"]
        assert (list(masks.shape), masks.dtype) == (expected["masks_shape"], np.float32)
        assert digest(masks.astype(np.uint8).tobytes()) == expected["masks_sha256"]
        assert list(map(digest, decoded["groundtruth_instance_masks_png"])) == expected["masks_png_sha256"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("file", ["coco.tfrecord", "edge.tfrecord"])
def test_decoding_matches_the_model_garden(golden, recorded, file, mode):
    decoder = TfExampleDecoder(**recorded["modes"][mode])
    records = list(read_tfrecords(golden / "tfrecord" / f"{file}.gz"))
    assert list(map(digest, records)) == [case["record_sha256"] for case in recorded["files"][file]]
    for record, case in zip(records, recorded["files"][file]):
        if "error" in case["decoded"][mode]:
            with pytest.raises(DataError):
                decoder.decode(record)
        else:
            assert_matches(decoder.decode(record), case["decoded"][mode], AREA_FACTORS.get(case["name"], 1))


def test_rewriting_gives_tensorflows_own_bytes(golden, tmp_path):
    write_tfrecords(tmp_path / "copy", read_tfrecords(golden / "tfrecord/edge.tfrecord"))
    assert (tmp_path / "copy").read_bytes() == (golden / "tfrecord/edge.tfrecord").read_bytes()


def test_source_ids_are_tensorflows_hash(recorded):
    cases = recorded["source_id_hashes"]
    assert [hashed_source_id(bytes.fromhex(case["hex"])) for case in cases] == [case["source_id"] for case in cases]


def record(changes):
    features = {"image/encoded": encoded(pixels()), "image/source_id": "a", "image/object/class/label": [1]}
    return make_example({**features, **dict(zip(BOX_KEYS, [0.0, 0.0, 0.5, 0.5])), **changes})


@pytest.mark.parametrize("sizes", [{}, {"image/width": WIDTH}, {"image/width": 7, "image/height": 7}])
def test_a_missing_area_comes_from_the_real_size(sizes):
    assert TfExampleDecoder().decode(record(sizes))["groundtruth_area"].tolist() == [HEIGHT * WIDTH / 4]


def test_a_cmyk_jpeg_becomes_rgb():
    red = encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    np.testing.assert_allclose(
        TfExampleDecoder().decode(record({"image/encoded": red}))["image"][0, 0], [255, 0, 0], atol=2
    )


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"image/encoded": []}, "no 'image/encoded'"),
        ({"image/encoded": encoded(pixels(), "JPEG")[:-99]}, "image/encoded.*truncated"),
        ({"image/source_id": 7}, "'image/source_id' holds int64 values"),
        ({"image/source_id": []}, "regenerate_source_id=True"),
        ({"image/height": [1, 2]}, "'image/height' holds 2 values"),
        ({"image/object/class/label": [1, 2]}, "label' has 2 values, but .*ymin' has 1"),
        ({"image/object/mask": [encoded(pixels()), encoded(pixels()[:5])]}, "masks differ in size"),
    ],
)
def test_a_faulty_record_names_the_feature(changes, message):
    with pytest.raises(DataError, match=message):
        TfExampleDecoder(include_mask=True).decode(record(changes))


def test_masks_are_refused_with_the_80_class_mapping():
    with pytest.raises(ValueError, match="include_mask.*coco91_to_80") as caught:
        TfExampleDecoder(coco91_to_80=True, include_mask=True)
    assert isinstance(caught.value, ipu.Error)
