"""The smallest COCO and VOC inputs that a metric takes."""

BOX = (10, 10, 20, 20)


def coco_dataset():
    """Image 1 holds a person, and image "b" a toothbrush."""
    return {
        "images": [{"id": 1}, {"id": "b"}],
        "categories": [{"id": 1, "name": "person"}, {"id": 90, "name": "toothbrush"}],
        "annotations": [
            {"id": 0, "image_id": 1, "category_id": 1, "bbox": BOX},
            {"id": 0, "image_id": "b", "category_id": 90, "bbox": BOX},
        ],
    }


def coco_result(image_id, category_id, bbox=BOX, score=0.5):
    return {"image_id": image_id, "category_id": category_id, "bbox": list(bbox), "score": score}


def write_voc(folder, image_id, objects):
    """`objects` are (name, (xmin, ymin, xmax, ymax), difficult)."""
    items = "".join(
        f"<object><name>{name}</name><difficult>{int(difficult)}</difficult><bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2), difficult in objects
    )
    (folder / f"{image_id}.xml").write_text(f"<annotation>{items}</annotation>")
