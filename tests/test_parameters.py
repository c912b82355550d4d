import argparse

import numpy as np
import pytest

from edgeboxes.cli import arguments
from edgeboxes.errors import UsageError
from edgeboxes.parameters import PRESETS, Parameters, resolve_parameters
from tests.support.parameters import RANGES


def parse_parameters(*command_line):
    arguments.add_run_arguments(parser := argparse.ArgumentParser())
    options = vars(parser.parse_args(["in", "out", *command_line]))
    return resolve_parameters(options["preset"], **Parameters.select_keywords(options))


def test_paper_presets_have_the_published_values():
    presets = (PRESETS[f"paper-{iou}"] for iou in (50, 70, 90))
    assert [(p.alpha, p.beta) for p in presets] == [(0.65, 0.55), (0.65, 0.75), (0.85, 0.95)]


@pytest.mark.parametrize("name", RANGES)
def test_numeric_parameter_rejects_invalid_values(name):
    low, high = RANGES[name]
    for invalid in (low - 1, high + 1, float("nan"), "3", [], True):
        with pytest.raises(UsageError, match=f"{name} must be"):
            resolve_parameters(**{name: invalid})


@pytest.mark.parametrize("name", RANGES)
def test_numeric_parameter_has_command_line_option(name):
    value = RANGES[name][0]
    option = f"--{name.replace('_', '-')}={value}"
    assert parse_parameters("--preset=fast", option) == resolve_parameters("fast", **{name: value})


def test_descriptors_none_enables_colour_and_clutter_unless_overridden():
    without = resolve_parameters(descriptors="none")
    assert without.colour_contrast > 0 and without.clutter_penalty > 0
    assert resolve_parameters(descriptors="none", colour_contrast=0).colour_contrast == 0
    assert resolve_parameters("paper-70", descriptors="none") == PRESETS["paper-70"]


def test_equal_numbers_of_different_types_are_recorded_identically():
    assert repr(resolve_parameters(kappa=2, max_boxes=np.int16(5))) == repr(
        resolve_parameters(kappa=2.0, max_boxes=5)
    )


@pytest.mark.parametrize("invalid", [16, (16,), (64, 16), (-1, 9), (1, 2), "16", (8, float("nan"))])
def test_box_size_rejects_anything_but_ascending_pair(invalid):
    with pytest.raises(UsageError, match=r"box_size must be \(MIN, MAX\)"):
        resolve_parameters(box_size=invalid)


def test_box_size_is_two_numbers_on_the_command_line():
    assert parse_parameters("--box-size", "16", "64") == resolve_parameters(
        box_size=np.array([16, 64])
    )


def test_working_size_increases_only_for_small_box_size():
    sizes = [
        resolve_parameters(box_size=(s, 900)).get_working_pixels((4000, 3000))
        for s in (16, 50, 400)
    ]
    assert sizes == [
        12_000_000,
        pytest.approx(12e6 * resolve_parameters().min_area / 50**2),
        resolve_parameters().working_pixels,
    ]


def test_paper_presets_use_no_seeds():
    assert {p.descriptors for name, p in PRESETS.items() if name.startswith("paper")} == {"none"}


@pytest.mark.parametrize(
    ("opencv_name", "expected_name"),
    [
        ("edgeMinMag", "min_edge_magnitude"),
        ("edge_min_mag", "min_edge_magnitude"),
        ("edgeMergeThr", "max_turn"),
        ("clusterMinMag", "min_group_magnitude"),
        ("maxAspectRatio", "max_aspect"),
        ("minBoxArea", "min_area"),
    ],
)
def test_opencv_parameter_name_gets_suggestion(opencv_name, expected_name):
    with pytest.raises(UsageError, match=f"did you mean '{expected_name}'"):
        resolve_parameters(**{opencv_name: 1})


def test_misspelled_name_gets_suggestion():
    with pytest.raises(UsageError, match="did you mean 'max_boxes'"):
        resolve_parameters(maxBoxes=3)
    with pytest.raises(UsageError, match="paper-70"):
        resolve_parameters("paper70")
