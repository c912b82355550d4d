"""Recall against the number of boxes, and against IoU."""

from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from edgeboxes.errors import UsageError
from edgeboxes.evaluation.recall import IOU_THRESHOLDS
from edgeboxes.evaluation.report import PAPER_IOU, Evaluation


def write_plot(evaluation: Evaluation, path: Path) -> None:
    file_format, max_boxes = path.suffix[1:].lower(), evaluation.max_boxes
    if file_format not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot must end in .png, .svg or .pdf: {path}")
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    *count_axes, iou_axes = figure.subplots(1, 3, sharey=True)
    labels = []
    for result in evaluation.results:
        recall = result.recall
        counts = np.unique(np.geomspace(1, max(result.max_box_count, 1), 200).round().astype(int))
        for axes, iou in zip(count_axes, (0.5, PAPER_IOU), strict=True):
            axes.semilogx(counts, [recall.get_recall(iou, count) for count in counts])
            axes.set(title=f"IoU {iou}", xlabel="Boxes per image")
        recalls = [recall.get_recall(iou, max_boxes) for iou in IOU_THRESHOLDS]
        iou_axes.plot(IOU_THRESHOLDS, recalls, marker=".")
        labels.append(f"{result.name} (AR {recall.get_average_recall(max_boxes):.3f})")
    iou_axes.set(title=f"{max_boxes:,} boxes per image", xlabel="IoU")
    count_axes[0].set(ylabel="Recall", ylim=(0, 1))
    for text in iou_axes.legend(iou_axes.lines, labels, loc="lower left").get_texts():
        text.set_parse_math(False)  # A directory name can contain dollar signs.
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, format=file_format, dpi=110)
