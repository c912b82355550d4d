import numpy as np
import pytest
import scipy.io
from PIL import Image, ImageDraw

from edgeboxes.training.edge_crops import SIDE, sample_crop
from edgeboxes.training.edge_labels import Example, compute_outline, read_examples
from edgeboxes.training.edge_pasting import paste_cutouts

REGIONS = (np.indices((40, 60))[1] >= 25).astype(np.uint16) + 1


@pytest.fixture
def directories(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (60, 40)).save(tmp_path / "images" / "a.JPG")
    return tmp_path / "images", tmp_path / "labels"


def test_read_examples_averages_bsds_labellers(directories):
    labellers = np.array([{"Segmentation": r} for r in (REGIONS, np.ones_like(REGIONS))], object)
    scipy.io.savemat(directories[1] / "a.mat", {"groundTruth": labellers})
    (example,) = read_examples(*directories)
    assert example.boundaries[7, 23:27].tolist() == [0, 0.25, 0.25, 0]


@pytest.mark.parametrize(("background", "foreground"), [(0, 255), (0, 1), (255, 0)])
def test_read_examples_accepts_png_lines_of_either_polarity(directories, background, foreground):
    lines = np.full((40, 60), background, np.uint8)
    lines[:, 25] = foreground
    Image.fromarray(lines).save(directories[1] / "a.png")
    assert read_examples(*directories)[0].boundaries[7, 24:27].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("b.png", (60, 40), "no JPEG"),
        ("a.png", (40, 60), "differ in size"),
        ("a.gif", (1, 1), "no"),
    ],
)
def test_read_examples_rejects_label_without_matching_image(directories, name, size, message):
    Image.new("L", size).save(directories[1] / name)
    with pytest.raises(ValueError, match=message):
        read_examples(*directories)


def test_sample_crop_keeps_target_aligned_with_edge():
    squares = (np.indices((320, 480)) // 80).sum(axis=0).astype(np.uint8) % 2
    example = Example(np.dstack([40 + 160 * squares] * 3), compute_outline(squares))
    for seed in range(20):
        pixels, target = sample_crop(example, np.random.default_rng(seed))
        assert (pixels.shape, target.shape) == ((SIDE, SIDE, 3), (SIDE, SIDE))
        gradient = np.hypot(*np.gradient(pixels.mean(axis=2)))
        assert np.corrcoef(gradient.ravel(), target.ravel())[0, 1] > 0.8


def test_paste_cutouts_draws_outline_of_pasted_region(directories):
    image, lines = Image.new("RGB", (200, 150)), Image.new("L", (200, 150))
    ImageDraw.Draw(image).ellipse((50, 40, 130, 100), fill="white")
    ImageDraw.Draw(lines).ellipse((50, 40, 130, 100), outline=255)
    image.save(directories[0] / "b.png")
    lines.save(directories[1] / "b.png")
    (cutouts,) = (example.cutouts for example in read_examples(*directories))
    assert [cutout.mask.shape for cutout in cutouts] == [(59, 79)]

    black = Example(np.zeros((600, 900, 3), np.uint8), np.zeros((600, 900), np.float32))
    rgb, boundaries, _ = paste_cutouts(black, cutouts, np.random.default_rng(0))
    expected = compute_outline((rgb[..., 0] > 127).astype(np.uint8))
    assert np.corrcoef(boundaries.ravel(), expected.ravel())[0, 1] > 0.8
    assert not black.rgb.any()
