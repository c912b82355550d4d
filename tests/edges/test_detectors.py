import os
import shutil

import cv2
import numpy as np
import pytest
from onnx import helper

from edgeboxes.core.seeds import select_seeds
from edgeboxes.edges.detectors import load_model, predict_edges_and_seeds
from edgeboxes.edges.models import SHIPPED_NETWORK, compute_model_checksum
from edgeboxes.edges.thinning import thin_edge_map
from edgeboxes.errors import UsageError
from edgeboxes.parameters import Parameters
from tests import naive


def detect_edges(rgb, edges):
    return predict_edges_and_seeds(rgb, Parameters(edges=edges)).edge_strength


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    """A model in OpenCV's format: one split, which marks patches with a strong gradient."""
    path = tmp_path_factory.mktemp("forest") / "model.yml.gz"
    file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    options = {
        "stride": 2,
        "shrinkNumber": 2,
        "patchSize": 32,
        "patchInnerSize": 16,
        "numberOfGradientOrientations": 4,
        "gradientSmoothingRadius": 0,
        "regFeatureSmoothingRadius": 2,
        "ssFeatureSmoothingRadius": 8,
        "gradientNormalizationRadius": 4,
        "selfsimilarityGridSize": 5,
        "numberOfTrees": 1,
        "numberOfTreesToEvaluate": 1,
    }
    file.startWriteStruct("options", cv2.FILE_NODE_MAP)
    for name, value in options.items():
        file.write(name, value)
    file.endWriteStruct()
    middle = [16 * y + x for y in range(6, 10) for x in range(6, 10)]
    tables = {
        "childs": [2, 0, 0],
        "featureIds": [3 * 256 + 8 * 16 + 8, 0, 0],
        "thresholds": [0.5, 0.0, 0.0],
        "edgeBoundaries": [0, 0, 0, len(middle)],
        "edgeBins": middle,
    }
    for name, values in tables.items():
        file.startWriteStruct(name, cv2.FILE_NODE_SEQ)
        file.startWriteStruct("", cv2.FILE_NODE_SEQ)
        for value in values:
            file.write("", value)
        file.endWriteStruct()
        file.endWriteStruct()
    file.release()
    return str(path)


@pytest.fixture(params=["net", "gradient", "forest"])
def edges(request):
    return request.getfixturevalue("forest") if request.param == "forest" else request.param


def test_detector_localizes_circle_outline(edges):
    rgb = np.full((110, 150, 3), (200, 190, 170), np.uint8)
    cv2.circle(rgb, (90, 50), 30, (120, 30, 40), -1, cv2.LINE_AA)
    strength = detect_edges(rgb, edges)
    actual = thin_edge_map(strength, strength.max() / 3, 2)
    assert len(actual.x) > 100
    assert np.median(abs(np.hypot(actual.x - 90, actual.y - 50) - 30.5)) < 1.5


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (33, 31), (64, 96)])
def test_detector_returns_map_of_input_size(edges, shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    strength = detect_edges(rgb, edges)
    assert (strength.shape, strength.dtype) == (shape, np.float32)
    assert 0 <= strength.min() <= strength.max() <= 1


def test_shipped_network_is_small_and_loads_by_path(tmp_path):
    assert SHIPPED_NETWORK.stat().st_size < 2_000_000
    copy = str(shutil.copy(SHIPPED_NETWORK, tmp_path / "Mine.ONNX"))
    rgb = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    expected = predict_edges_and_seeds(rgb, Parameters(descriptors="net"))
    for models in ({"edges": copy, "descriptors": "net"}, {"descriptors": copy}):
        np.testing.assert_equal(predict_edges_and_seeds(rgb, Parameters(**models)), expected)
    assert compute_model_checksum(copy) == compute_model_checksum("net")


@pytest.mark.parametrize("pixel_count", [30_000, 50_000, 150_000])
def test_best_seed_is_in_working_pixels_for_any_descriptor_pixels(pixel_count):
    rgb = np.full((220, 330, 3), (200, 190, 170), np.uint8)
    cv2.circle(rgb, (200, 100), 60, (120, 30, 40), -1, cv2.LINE_AA)
    parameters = Parameters(descriptors="net", descriptor_pixels=pixel_count)
    (best,) = select_seeds(predict_edges_and_seeds(rgb, parameters).seeds, True, 1)
    assert naive.compute_iou(best, [140, 40, 261, 161]) > 0.8


def test_float_network_gets_normalized_input_and_cells_are_unpacked(tmp_path):
    """The network returns the green channel, as cells of 4×4."""
    nodes = [
        helper.make_node("Constant", [], ["green"], value_ints=[1]),
        helper.make_node("Gather", ["pixels", "green"], ["plane"], axis=1),
        helper.make_node("SpaceToDepth", ["plane"], ["cells"], blocksize=4),
    ]
    ends = ([helper.make_tensor_value_info(name, 1, None)] for name in ("pixels", "cells"))
    graph, opsets = helper.make_graph(nodes, "green", *ends), [helper.make_opsetid("", 17)]
    path = tmp_path / "floats.onnx"
    path.write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    rgb = np.random.default_rng(0).integers(0, 256, (37, 70, 3), np.uint8)
    np.testing.assert_allclose(detect_edges(rgb, str(path)), rgb[..., 1] / 127.5 - 1, atol=1e-6)
    with pytest.raises(UsageError, match="predicts no seeds"):
        load_model(str(path), "descriptors")


def test_model_is_reloaded_when_file_changes(tmp_path):
    copy = shutil.copy(SHIPPED_NETWORK, tmp_path / "mine.onnx")
    load_model(str(copy), "edges")
    copy.write_bytes(b"corrupt")
    os.utime(copy, (1, 1))
    with pytest.raises(UsageError, match="not an edge or seed network"):
        load_model(str(copy), "edges")


@pytest.mark.parametrize("content", ["", "not a model", "%YAML:1.0\n---\nname: 3\n", None])
def test_invalid_model_error_names_file(tmp_path, content):
    path = tmp_path / "model.yml"
    if content is not None:
        path.write_text(content)
    with pytest.raises(UsageError, match=r"model\.yml"):
        load_model(str(path), "edges")
