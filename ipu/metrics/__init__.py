"""The figures that detection and segmentation papers report, from arrays or from each field's own files."""

from ipu.metrics.coco import coco_ap

__all__ = ["coco_ap"]
