"""The detector example, with pixel colours in place of the backbone's features."""

import re

import numpy as np
import pytest
from PIL import Image

from edgeboxes.store.writer import Row
from tests.support.annotations import write_voc
from tests.support.outputs import write_output

torch = pytest.importorskip("torch")

from examples import train_detector  # noqa: E402


def test_pooling_averages_features_within_each_bin():
    features = torch.rand(12, 24, 2, generator=torch.Generator().manual_seed(0))
    pooled = train_detector.pool_regions(features, torch.tensor([[0.25, 0, 0.75, 0.5]]))
    bins = pooled[0, :50].reshape(5, 5, 2)
    assert torch.allclose(bins[1, 3], features[0:2, 14:18].mean((0, 1)))
    assert torch.allclose(bins[3, 0], features[4:6, 3:6].mean((0, 1)))
    assert not bins[0].any()  # The context above the box is outside the image.


def test_applying_deltas_inverts_encoding():
    boxes, targets = torch.tensor([[0.1, 0.2, 0.5, 0.9]]), torch.tensor([[0.2, 0.1, 0.9, 0.6]])
    deltas = train_detector.encode_deltas(boxes, targets)
    assert torch.allclose(train_detector.apply_deltas(boxes, deltas), targets)


def test_mean_ap_follows_voc_protocol():
    objects = torch.tensor([[0.0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1], [6, 0, 7, 1]])
    labels, is_difficult = torch.tensor([1, 1, 1, 2]), torch.tensor([False, False, True, False])
    sample = train_detector.Sample("a", None, objects, labels, is_difficult)
    # Class 1: correct, duplicate, difficult (ignored), IoU 0.6. Class 2: another class's object.
    boxes = torch.stack([*objects[[0, 0, 2]], torch.tensor([2, 0, 2.6, 1]), objects[1]])
    scores = torch.linspace(1, 0.5, 5)
    detections = train_detector.Detections(boxes, torch.tensor([1, 1, 1, 1, 2]), scores)
    ap50, ap75 = (train_detector.compute_mean_ap([sample], [detections], t) for t in (0.5, 0.75))
    assert (ap50, ap75) == pytest.approx(((1 + 2 / 3) / 2 / 2, 1 / 2 / 2))


def test_detector_learns_to_find_squares_among_proposals(tmp_path, monkeypatch, capsys):
    random, voc, rows = np.random.default_rng(0), tmp_path / "voc", []
    (voc / "JPEGImages").mkdir(parents=True)
    for split, indexes in (("train", range(24)), ("val", range(24, 32))):
        labels = {}
        for name in map(str, indexes):
            corners = random.integers(0, 40, (20, 2))
            boxes = np.hstack([corners, corners + 24])
            image = Image.fromarray(random.integers(0, 100, (64, 80, 3), np.uint8))
            image.paste("red", tuple(boxes[-1]))  # The last proposal is the object.
            image.save(voc / f"JPEGImages/{name}.jpg")
            labels[name] = (80, 64, [boxes[-1]])
            rows.append(Row(f"{name}.jpg", 80, 64, boxes, np.ones(20), image_id=name))
        write_voc(voc, labels, split)
    write_output(tmp_path / "out", rows)
    monkeypatch.setattr(
        train_detector, "compute_features", lambda image: torch.tensor(np.array(image.reduce(4)))
    )
    monkeypatch.setattr(train_detector, "BATCH_SIZE", 64)

    train_detector.main([str(tmp_path / "out"), str(voc)])
    assert float(re.search(r"AP50 ([\d.]+)", capsys.readouterr().out)[1]) > 0.9
