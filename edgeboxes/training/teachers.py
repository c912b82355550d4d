"""The two pretrained models that label images: SAM 2.1 and DINOv2, both Apache-2.0."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

SEGMENTER_NAME = "facebook/sam2.1-hiera-small"
TOKEN_MODEL_NAME = "facebook/dinov2-small"
_PATCH_SIZE = 14
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PROMPT_BATCH_SIZE = 256  # Bounds the mask decoder's memory.


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _select_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def _normalize_images(images: Iterable[Tensor], side: int) -> Tensor:
    """3×H×W bytes as an N×3×side×side batch with ImageNet's normalization."""
    batch = torch.cat(
        [functional.interpolate(each[None] / 255, side, mode="bicubic") for each in images]
    )
    mean, deviation = (batch.new_tensor(each)[:, None, None] for each in (_MEAN, _DEVIATION))
    return ((batch - mean) / deviation).to(_select_dtype(batch.device))


def _to_planes(images: Sequence[NDArray[np.uint8]], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(rgb).to(device).permute(2, 0, 1) for rgb in images]


class Segmenter:
    """SAM 2.1 on images resized to `side`×`side`."""

    def __init__(self, side: int, device: torch.device) -> None:
        from transformers import Sam2Config, Sam2Model

        config = Sam2Config.from_pretrained(SEGMENTER_NAME)
        config.prompt_encoder_config.image_size = side
        config.vision_config.backbone_feature_sizes = [[side // n] * 2 for n in (4, 8, 16)]
        model = Sam2Model.from_pretrained(
            SEGMENTER_NAME, config=config, dtype=_select_dtype(device)
        )
        self._model, self._side, self._device = model.to(device), side, device

    @torch.inference_mode()
    def embed_images(self, images: Sequence[NDArray[np.uint8]]) -> list[list[Tensor]]:
        """Each image's feature pyramid."""
        pixels = _normalize_images(_to_planes(images, self._device), self._side)
        levels = self._model.get_image_embeddings(pixels)
        return [[level[i : i + 1].contiguous() for level in levels] for i in range(len(images))]

    @torch.inference_mode()
    def predict_masks(self, embedding: list[Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        """Three masks for each (x, y) of `points`, in 0 to 1: their logits and predicted IoUs."""
        outputs = [
            self._model(image_embeddings=embedding, input_points=batch[None, :, None] * self._side)
            for batch in points.to(self._device).split(_PROMPT_BATCH_SIZE)
        ]
        logits = torch.cat([output.pred_masks[0].flatten(0, 1) for output in outputs])
        return logits, torch.cat([output.iou_scores.flatten() for output in outputs]).float()


class Tokens(NamedTuple):
    """One image as DINOv2 sees it. Tokens have unit length."""

    patches: Tensor  # (grid², 384)
    class_token: Tensor  # (384,)
    attention: Tensor  # (grid²,): the class token's in the last layer, with a mean of 1


class TokenModel:
    """DINOv2 on images resized to `grid`×`grid` patches."""

    def __init__(self, grid: int, device: torch.device) -> None:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(
            TOKEN_MODEL_NAME, dtype=_select_dtype(device), attn_implementation="eager"
        )
        self._model, self.grid, self._device = model.to(device), grid, device

    @torch.no_grad()
    def compute_tokens(self, images: Sequence[NDArray[np.uint8]]) -> list[Tokens]:
        pixels = _normalize_images(_to_planes(images, self._device), self.grid * _PATCH_SIZE)
        output = self._model(pixels, output_attentions=True)
        tokens = functional.normalize(output.last_hidden_state.float(), dim=2)
        heads = output.attentions[-1][:, :, 0, 1:].float()
        attention = (heads / heads.mean(2, keepdim=True)).mean(1)
        return list(map(Tokens, tokens[:, 1:], tokens[:, 0], attention))

    @torch.no_grad()
    def compute_patch_tokens(self, planes: Tensor) -> Tensor:
        """`Tokens.patches` for N×3×H×W bytes on the device."""
        output = self._model(_normalize_images(planes, self.grid * _PATCH_SIZE))
        return functional.normalize(output.last_hidden_state[:, 1:].float(), dim=2)
