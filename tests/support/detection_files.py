"""Small detection datasets, written the way labelling tools write them."""

import io
import json

import numpy as np
from PIL import Image

from ipu.data import make_example, write_tfrecords

HEIGHT, WIDTH = 20, 30


def pixels(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


def encoded(image, format="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def coco_document(count=2):
    """The first picture has one toothbrush, and the others have nothing."""
    return {
        "images": [{"id": 10 + i, "file_name": f"{i}.png", "height": HEIGHT, "width": WIDTH} for i in range(count)],
        "categories": [{"id": 90, "name": "toothbrush"}, {"id": 1, "name": "person"}],
        "annotations": [{"id": 1, "image_id": 10, "category_id": 90, "bbox": [2, 3, 10, 5], "iscrowd": 0}],
    }


def write_coco(root, count=2, document=None):
    for i in range(count):
        put(root / f"images/{i}.png", encoded(pixels(i)))
    return put(root / "labels.json", json.dumps(document or coco_document(count)))


VOC_OBJECT = """<object><name>toothbrush</name><difficult>1</difficult>
<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>12</xmax><ymax>8</ymax></bndbox></object>"""


def voc_xml(name, objects=VOC_OBJECT):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n<filename>{name}</filename>\n{size}\n{objects}\n</annotation>\n"


def write_voc(root):
    """The same pictures and box as `write_coco`."""
    for i, objects in enumerate([VOC_OBJECT, ""]):
        put(root / f"JPEGImages/{i}.png", encoded(pixels(i)))
        put(root / f"Annotations/{i}.xml", voc_xml(f"{i}.png", objects))
    return root


def contents(dataset):
    """Each picture's (class name, box) pairs, by its id."""
    names = list(dataset.categories.values())
    return {
        item.image_id: [
            (names[label], box) for label, box in zip(item.labels, item.boxes.astype(float).round(3).tolist())
        ]
        for item in map(dataset.annotation, range(len(dataset)))
    }


def record(source_id=None, seed=0, **objects):
    """A record as TensorFlow's converters write it, with the box of `write_coco`. `objects` gives its class."""
    sides = dict(xmin=2 / WIDTH, ymin=3 / HEIGHT, xmax=12 / WIDTH, ymax=8 / HEIGHT)
    features = {f"image/object/bbox/{side}": [value] for side, value in sides.items()}
    features.update({f"image/object/class/{key}": [value] for key, value in objects.items()})
    ids = {} if source_id is None else {"image/source_id": source_id}
    return {"image/encoded": encoded(pixels(seed)), **ids, **features}


def write_records(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tfrecords(path, map(make_example, records))
    return path
