"""Checkpoints, and the export to 8 bits."""

import cv2
import numpy as np
import onnxruntime
import pytest
import torch

from edgeboxes.edges.encoding import EDGE_OUTPUT, OUTPUT_SCALE, OUTPUT_ZERO, SEED_OUTPUTS
from edgeboxes.edges.network import Network
from edgeboxes.training import loop
from edgeboxes.training.edge_labels import Example, compute_outline
from edgeboxes.training.edge_network import EdgeModel, train_edge_network
from edgeboxes.training.network import SeedModel
from edgeboxes.training.quantize import export_network

torch.set_num_threads(1)
SQUARES = (np.indices((200, 200)) // 50).sum(axis=0).astype(np.uint8) % 2
IMAGE = np.dstack([200 * SQUARES] * 3)


def test_resumed_training_writes_same_weights_as_uninterrupted(tmp_path, monkeypatch):
    examples, config = [Example(IMAGE, compute_outline(SQUARES))], loop.TrainingConfig(4, seed=1)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL", 2)
    train_edge_network(examples, config, tmp_path / "complete.onnx")

    with monkeypatch.context() as interrupted, pytest.raises(ZeroDivisionError):
        interrupted.setattr("builtins.print", lambda *_, **__: 1 / 0)
        train_edge_network(examples, config, tmp_path / "resumed.onnx")
    assert torch.load(tmp_path / "resumed.seed1-steps4.pt")[0] == 2
    train_edge_network(examples, config, tmp_path / "resumed.onnx")

    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "complete.onnx").read_bytes()
    assert Network(tmp_path / "complete.onnx").predict(IMAGE).edge_strength.shape == (200, 200)


@pytest.mark.parametrize(
    ("model_type", "names"), [(EdgeModel, [EDGE_OUTPUT]), (SeedModel, [EDGE_OUTPUT, *SEED_OUTPUTS])]
)
def test_8_bit_outputs_match_float_outputs(tmp_path, model_type, names):
    torch.manual_seed(0)
    model = model_type()
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    rgb = cv2.resize(noise, (272, 208))  # The coarse levels have odd sizes.
    pixels = torch.from_numpy(rgb).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1  # One pass then sets the running statistics.
        model(pixels)
        export_network(model, names, [pixels], tmp_path / "network.onnx")
        expected_outputs = model(pixels)
    outputs = onnxruntime.InferenceSession(tmp_path / "network.onnx").run(
        names, {"pixels": rgb[None]}
    )
    for name, output in zip(names, outputs, strict=True):
        expected = expected_outputs[name].permute(0, 2, 3, 1).numpy()
        error = (output.astype(float) - OUTPUT_ZERO) * OUTPUT_SCALE - expected
        assert np.abs(error).mean() < 0.15 * expected.std()
