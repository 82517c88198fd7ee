"""KITTI's image boxes as a detection dataset."""

from __future__ import annotations

from pathlib import Path

from ipu.data import kitti
from ipu.data.findings import Findings, Request
from ipu.data.folders import FolderDataset, Locator, children
from ipu.data.splits import choose_split
from ipu.data.table import Object, Picture, checked_box, tabulate
from ipu.errors import DataError

FORMAT = "KITTI"


def open_kitti(path: Path, request: Request, split: str | None) -> FolderDataset:
    """`split` is the one that `path` holds, if the dataset has a folder for each."""
    homes = children(path, ["imagesets"]) or children(path.absolute().parent, ["imagesets"] * (path.name == "training"))
    lists = {file.stem: file for sets in homes for file in sorted(sets.glob("*.txt"))}
    chosen = [lists[choose_split(lists, request.split, path)]] if request.split and not split else []
    files = kitti.label_files(path, kitti.read_frame_list(chosen[0]) if chosen else None)
    pictures = []
    for frame, file in files.items():
        try:
            labels = kitti.read_kitti_labels(file)
            objects = [Object(checked_box(box), name) for box, name in zip(labels.bbox.tolist(), labels.type.tolist())]
        except DataError as error:
            request.findings.error(
                "label files that cannot be read", error if str(file) in str(error) else f"{file}: {error}"
            )
            objects = []
        pictures.append(Picture(frame, frame, None, objects))
    table = tabulate(pictures, None, request.findings).relabelled(request.categories, path, by_id=False)
    frame, file = next(iter(files.items()))
    home = file.absolute().parents[frame.count("/")]
    folders = [request.images] if request.images else children(home.parent, ["image_2", "images", "data"])[:1] or [home]
    locator = Locator([(picture.name,) for picture in pictures], folders)
    return FolderDataset(FORMAT, table, [path, *chosen, *files.values()], locator, split or request.split)


def check_lidar(dataset: FolderDataset, sampled: range, findings: Findings) -> bool:
    """Check the calibration and the scans, as far as they are beside the labels. Return whether there are scans."""
    root = kitti.beside(dataset.files[-1], dataset._table.pictures[-1].name, "")
    for folder, suffix, read in (
        ("calib", "txt", kitti.read_kitti_calibration),
        ("velodyne", "bin", kitti.read_kitti_scan),
    ):
        for index, picture in enumerate(dataset._table.pictures if (root / folder).is_dir() else []):
            file = root / folder / f"{picture.name}.{suffix}"
            try:
                if not file.is_file():
                    findings.error(f"frames without a file in {folder}", file)
                elif folder == "calib" or index in sampled:
                    read(file)
            except DataError as error:
                findings.error(f"files in {folder} that cannot be read", error)
    return (root / "velodyne").is_dir()
