"""The figures that detection and segmentation papers report, from arrays or from each field's own files."""

from ipu.metrics.coco import coco_ap
from ipu.metrics.kitti import kitti_ap
from ipu.metrics.lingvo import average_precision3d
from ipu.metrics.overlap import pairwise_iou3d
from ipu.metrics.plot import plot_pr_curves
from ipu.metrics.segmentation import MeanIoU, mean_iou
from ipu.metrics.voc import voc_ap
from ipu.metrics.waymo import detection_metrics
from ipu.metrics.waymo_files import read_waymo_objects

__all__ = [
    "coco_ap",
    "voc_ap",
    "pairwise_iou3d",
    "kitti_ap",
    "average_precision3d",
    "detection_metrics",
    "read_waymo_objects",
    "mean_iou",
    "MeanIoU",
    "plot_pr_curves",
]
