import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from edgeboxes.api import compute_stages
from edgeboxes.cli.main import main
from edgeboxes.image.decode import load_image
from edgeboxes.parameters import resolve_parameters
from edgeboxes.show.stages import (
    CROSSING_COLOUR,
    INSIDE_COLOUR,
    OUTSIDE_COLOUR,
    compute_contour_colours,
)
from tests.support.images import encode_image, make_jpeg


@pytest.mark.parametrize("working_pixels", [400 * 200, 200 * 100])
def test_contour_colour_depends_on_position_relative_to_box(working_pixels):
    canvas = np.full((200, 400), 230, np.uint8)
    for left in (30, 160, 290):
        canvas[60:140, left : left + 80] = 20
    parameters = resolve_parameters(edges="gradient", working_pixels=working_pixels)
    image = load_image(canvas, working_pixels=working_pixels)
    stages = compute_stages(image, parameters)
    colours = compute_contour_colours(image, stages, [10, 30, 200, 170], parameters.inset)
    x = stages.edges.x * 400 / stages.edges.width
    y = stages.edges.y * 200 / stages.edges.height
    # The second square's top and bottom run through the box's right side.
    cut = (x > 175) & (x < 195) & (abs(y - 100) > 30)
    for part, colour in (
        (x < 130, INSIDE_COLOUR),
        (cut, CROSSING_COLOUR),
        (x > 270, OUTSIDE_COLOUR),
    ):
        np.testing.assert_allclose(np.median(colours[part], axis=0), to_rgb(colour), atol=0.1)


def test_show_writes_figure_without_replacing_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blank = encode_image(np.zeros((40, 50), np.uint8), "PNG")
    (tmp_path / "a.jpg").write_bytes(make_jpeg())
    (tmp_path / "blank.png").write_bytes(blank)

    def has_contours():
        rgb = np.asarray(Image.open("a-stages.png").convert("RGB")) / 255
        return (abs(rgb - to_rgb(INSIDE_COLOUR)).max(axis=2) < 0.02).any()

    assert main(["show", "a.jpg"]) == 0 and has_contours()
    assert main(["show", "blank.png", "a-stages.png"]) == 0 and not has_contours()
    assert main(["show", "a.jpg", "--score-threshold", "1"]) == 0 and not has_contours()
    assert main(["show", "a.jpg", "blank.png"]) == 2
    assert (tmp_path / "blank.png").read_bytes() == blank
    assert main(["show", "a.jpg", "--box", "0", "0", "161", "50"]) == 2
    assert "within the 160×120 image" in capsys.readouterr().err
