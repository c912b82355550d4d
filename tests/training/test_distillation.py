"""Labelling and training on drawn rectangles, with simple models in place of the teachers."""

import cv2
import numpy as np
import pytest
import torch
from scipy.special import expit

from edgeboxes import propose
from edgeboxes.edges.encoding import SEED_OUTPUTS, SEED_STRIDES
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.training import batches, labelling
from edgeboxes.training.batches import sample_batch
from edgeboxes.training.dataset import MAX_BOX_COUNT, Batch, load_training_set, snap_outlines
from edgeboxes.training.distillation import train_network
from edgeboxes.training.labels import list_label_files, read_labels
from edgeboxes.training.logistic import fit_logistic
from edgeboxes.training.loop import TrainingConfig
from edgeboxes.training.losses import compute_losses
from edgeboxes.training.network import SeedModel
from edgeboxes.training.objectness import compute_objectness, fit_objectness, read_coefficients
from edgeboxes.training.pasting import paste_objects
from edgeboxes.training.teachers import Tokens

torch.set_num_threads(1)
CONFIG = labelling.LabellingConfig(grid=4)
RECTANGLES = {f"{i}.png": [30 + 6 * i, 18 + 6 * i, 114 + 6 * i, 90 + 6 * i] for i in range(6)}


class ColourSegmenter:
    """A prompt's mask is every pixel of the prompt's colour."""

    def __init__(self):
        self.image_count = 0

    def embed_images(self, images):
        self.image_count += len(images)
        planes = (
            cv2.resize(rgb[..., 0], (96, 96), interpolation=cv2.INTER_NEAREST) for rgb in images
        )
        return [[torch.from_numpy(plane)] for plane in planes]

    def predict_masks(self, embedding, points):
        x, y = (points * 96).long().T
        masks = (embedding[0] == embedding[0][y, x, None, None]).repeat_interleave(3, 0)
        return masks * 10.0 - 5, torch.full((len(masks),), 0.9)


class BrightnessTokenModel:
    grid = 12

    def compute_patch_tokens(self, planes):
        cells = torch.nn.functional.adaptive_avg_pool2d(planes[:, :1] / 255, self.grid)
        return torch.nn.functional.one_hot((cells.flatten(1) > 0.5).long(), 384).float()

    def compute_tokens(self, images):
        patches = self.compute_patch_tokens(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))
        return [Tokens(each, each[0], each[:, 1] + 0.1) for each in patches]


def label_images(directory, config=CONFIG):
    segmenter = ColourSegmenter()
    teachers = segmenter, BrightnessTokenModel()
    labelling.label_directory(directory / "images", directory / "labels", teachers, config)
    return segmenter.image_count


def read_all_labels(directory):
    return [each for path in list_label_files(directory / "labels") for each in read_labels(path)]


def write_images(directory):
    (directory / "images").mkdir()
    for name, (x0, y0, x1, y1) in RECTANGLES.items():
        rgb = np.full((144, 192, 3), 20, np.uint8)
        rgb[y0:y1, x0:x1] = 230
        cv2.imwrite(str(directory / "images" / name), rgb)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    write_images(directory := tmp_path_factory.mktemp("rectangles"))
    label_images(directory)
    return directory


@pytest.fixture(scope="module")
def coefficients(directory):
    images = read_all_labels(directory)
    ious = [compute_iou_matrix(each.boxes, RECTANGLES[each.name])[:, 0] for each in images]
    return fit_objectness(images, ious, [100] * len(images))


@pytest.fixture(scope="module")
def dataset(directory, coefficients):
    paths = directory / "images", directory / "labels"
    return load_training_set(*paths, coefficients, BrightnessTokenModel(), torch.device("cpu"))


def test_labels_contain_each_distinct_mask_once(directory):
    images = read_all_labels(directory)
    assert sorted(each.name for each in images) == sorted(RECTANGLES)
    for labels in images:
        expected = [[0, 0, 192, 144], RECTANGLES[labels.name]]
        np.testing.assert_allclose(sorted(labels.boxes.tolist()), expected, atol=1.5)


def test_labelling_resumes_and_rejects_labels_of_other_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(labelling, "_IMAGES_PER_FILE", 2)
    write_images(tmp_path)
    (tmp_path / "images" / "corrupt.png").write_bytes(b"not an image")
    assert label_images(tmp_path) == 6
    path = next(
        path for path in list_label_files(tmp_path / "labels") if len([*read_labels(path)]) == 2
    )
    content = path.read_bytes()
    path.unlink()
    assert label_images(tmp_path) == 2
    assert path.read_bytes() == content
    with pytest.raises(ValueError, match="other images or settings"):
        label_images(tmp_path, CONFIG._replace(grid=5))


def test_objectness_separates_object_from_background(directory, coefficients):
    assert coefficients.keys() == read_coefficients().keys()
    for labels in read_all_labels(directory):
        is_object = labels.boxes[:, 0] > 0
        np.testing.assert_allclose(compute_objectness(labels, coefficients), is_object, atol=0.1)


def test_logistic_regression_recovers_coefficients():
    features = np.column_stack([np.ones(500), np.random.default_rng(0).normal(size=(500, 2))])
    actual = fit_logistic(features, expit(features @ [-2, 1, -0.5]), np.ones(500), penalty=0)
    np.testing.assert_allclose(actual, [-2, 1, -0.5], atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_batch_boxes_and_outlines_are_aligned_with_pixels(dataset, seed, monkeypatch):
    monkeypatch.setattr(batches, "paste_objects", lambda *_: None)
    monkeypatch.setattr(batches, "_perturb_colours", lambda pixels: pixels)
    monkeypatch.setattr(batches, "_MIN_VISIBLE_FRACTION", 0)  # Every bright pixel then has a box.
    batch = sample_batch(dataset, 1, np.random.default_rng(seed))
    for pixels, (outlines,), _, boxes in zip(*batch, strict=True):
        is_bright = pixels[0] > 0.5
        covered = torch.zeros_like(is_bright)
        for x0, y0, x1, y1 in boxes[boxes[:, 4] > 0.5, :4].round().long():
            covered[y0:y1, x0:x1] = True
        assert (covered & is_bright).sum() > 0.85 * (covered | is_bright).sum()
        boundary = cv2.morphologyEx(np.uint8(is_bright), cv2.MORPH_GRADIENT, np.ones((9, 9)))
        assert boundary[outlines > 0.5].mean() > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_pasted_objects_get_boxes_and_outlines(dataset, seed):
    torch.manual_seed(seed)
    shapes = (3, 320, 320), (1, 320, 320), (32, 20, 20), (MAX_BOX_COUNT, 5)
    batch = Batch._make(torch.zeros(1, *shape) for shape in shapes)
    paste_objects(batch, dataset, np.random.default_rng(seed))
    is_bright, covered = batch.pixels[0, 0] > 0.45, torch.zeros(320, 320, dtype=torch.bool)
    for x0, y0, x1, y1 in batch.boxes[0, batch.boxes[0, :, 4] > 0, :4].round().long():
        covered[y0:y1, x0:x1] = True
    assert (covered & is_bright).sum() > 0.85 * (covered | is_bright).sum() > 0
    boundary = is_bright & ~torch.from_numpy(cv2.erode(np.uint8(is_bright), np.ones((3, 3))) > 0)
    # The mask is within a pixel of the rectangle, since it has a lower resolution.
    near_outline = cv2.dilate(batch.outlines[0, 0].numpy(), np.ones((3, 3)))
    assert near_outline[boundary.numpy()].mean() > 0.8


def test_snapping_moves_outline_onto_image_edge():
    rgb, outlines = np.zeros((20, 40, 3), np.uint8), np.zeros((20, 40), np.uint8)
    rgb[:, 20], rgb[:, 21:], outlines[:, 18] = 100, 200, 255
    assert (snap_outlines(outlines, rgb).argmax(axis=1) == 20).all()


def test_box_loss_is_zero_only_for_exact_distances():
    box = torch.tensor([10.0, 14, 60, 58])
    boxes = torch.tensor([[[*box, 1.0]]])
    batch = Batch(
        torch.zeros(1, 3, 128, 128), torch.zeros(1, 1, 128, 128), torch.zeros(1, 32, 8, 8), boxes
    )
    outputs = SeedModel().eval()(batch.pixels)
    assert compute_losses(outputs, batch)["boxes"] > 0.5
    for name, stride in zip(SEED_OUTPUTS, SEED_STRIDES, strict=True):
        y, x = (torch.from_numpy(np.indices(outputs[name].shape[2:])) + 0.5) * stride
        distances = torch.stack([x - box[0], y - box[1], box[2] - x, box[3] - y]).clamp(min=0.01)
        outputs[name][0, :4] = 4 * (distances / (2 * stride)).log()
    assert compute_losses(outputs, batch)["boxes"] < 1e-4


def test_trained_network_is_accepted_as_edges_and_descriptors(dataset, directory, capsys):
    weights = directory / "network.onnx"
    train_network(dataset, TrainingConfig(3, seed=0), 1, weights)
    assert "step 3/3" in capsys.readouterr().out
    image = directory / "images" / "0.png"
    scores = propose(image, edges="gradient", descriptors=weights).scores
    assert len(scores) and scores[0] != propose(image, edges="gradient").scores[0]
    assert len(propose(image, edges=weights, descriptors=weights, min_edge_magnitude=0).boxes)
