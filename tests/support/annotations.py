"""Small COCO files and VOC directories. Images are `name: (width, height, boxes)`."""

import json
from pathlib import Path


def write_coco(path: Path, images: dict[str, tuple], ids: list | None = None) -> Path:
    """Ids count from 1 unless given. A box with a fifth number is a crowd."""
    document: dict = {"info": {}, "images": [], "annotations": []}
    document["categories"] = [{"id": 3}, {"id": 8}]
    for image_id, name in zip(ids or range(1, len(images) + 1), images, strict=True):
        width, height, boxes = images[name]
        image = {"id": image_id, "file_name": name, "width": width, "height": height}
        document["images"].append(image)
        for x0, y0, x1, y1, *crowd in boxes:
            document["annotations"].append(
                {
                    "id": len(document["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": 8,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "iscrowd": len(crowd),
                }
            )
    path.write_text(json.dumps(document))
    return path


def write_voc(directory: Path, images: dict[str, tuple], split: str = "train") -> Path:
    """Names are stems. A box with a fifth number is difficult. No images are written."""
    for part in ("Annotations", "ImageSets/Main"):
        (directory / part).mkdir(parents=True, exist_ok=True)
    (directory / f"ImageSets/Main/{split}.txt").write_text("".join(f"{stem}\n" for stem in images))
    for stem, (width, height, boxes) in images.items():
        objects = "".join(
            f"<object><name>cat</name><difficult>{len(difficult)}</difficult><bndbox>"
            f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            "</bndbox></object>"
            for x0, y0, x1, y1, *difficult in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>"
        (directory / f"Annotations/{stem}.xml").write_text(
            f"<annotation>{size}{objects}</annotation>"
        )
    return directory
