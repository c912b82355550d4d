"""The network that predicts edges and seed boxes."""

from torch import Tensor, nn

from edgeboxes.edges.encoding import EDGE_CELL, EDGE_OUTPUT, SEED_CHANNELS, SEED_OUTPUTS
from edgeboxes.training.layers import Convolution, Merge, Residual

TOKEN_CHANNELS = 32  # DINOv2's principal components, which the auxiliary heads predict.
TOKEN_OUTPUTS = ("tokens16", "tokens32")


class SeedModel(nn.Module):
    """A U-shaped network from N×3×H×W pixels in [-1, 1] to the outputs of `edges/encoding.py`.

    Each level from 1/4 to 1/32 takes a similar time, so most parameters are at the coarse levels.
    Widths are multiples of 16, the block size of ONNX Runtime's AVX-512 kernels.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down4 = nn.Sequential(Convolution(3, 32, 4, size=4), Convolution(32, 16))
        self.down8 = nn.Sequential(Convolution(16, 32, 2), Residual(32))
        self.down16 = nn.Sequential(Convolution(32, 64, 2), Residual(64))
        self.down32 = nn.Sequential(Convolution(64, 96, 2), Residual(96))
        self.down64 = nn.Sequential(Convolution(96, 96, 2), Residual(96))
        self.merge32, self.up32 = Merge(96, 96), Residual(96)
        self.merge16, self.up16 = Merge(96, 64), Residual(64)
        self.merge8, self.up8 = Merge(64, 32), Residual(32)
        self.merge4, self.up4 = Merge(32, 16), Convolution(16, 16)
        self.edge_head = nn.Conv2d(16, EDGE_CELL**2, 3, padding=1)
        self.seed_heads = nn.ModuleList(
            nn.Sequential(first, nn.Conv2d(first.convolution.out_channels, SEED_CHANNELS, 1))
            for first in (
                Convolution(32, 32, size=1),
                Convolution(64, 64, size=1),
                Convolution(96, 96, size=1),
                Convolution(96, 96, size=1),
            )
        )
        # Used in training only. They teach the trunk which cells belong to one object.
        self.token_heads = nn.ModuleList(
            nn.Sequential(Convolution(channels, 96, size=1), nn.Conv2d(96, TOKEN_CHANNELS, 1))
            for channels in (64, 96)
        )
        # Few pixels are edges, and few cells are objects.
        nn.init.constant_(self.edge_head.bias, -3.0)
        for head in self.seed_heads:
            nn.init.constant_(head[1].bias[4:], -4.0)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        at4 = self.down4(pixels)
        at8 = self.down8(at4)
        at16 = self.down16(at8)
        at32 = self.down32(at16)
        at64 = self.down64(at32)
        at32 = self.up32(self.merge32(at64, at32))
        at16 = self.up16(self.merge16(at32, at16))
        at8 = self.up8(self.merge8(at16, at8))
        outputs = {EDGE_OUTPUT: self.edge_head(self.up4(self.merge4(at8, at4)))}
        for name, head, features in zip(
            SEED_OUTPUTS + TOKEN_OUTPUTS,
            [*self.seed_heads, *self.token_heads],
            (at8, at16, at32, at64, at16, at32),
            strict=True,
        ):
            outputs[name] = head(features)
        return outputs
