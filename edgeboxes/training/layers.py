"""The layers that networks are built from. `quantize.py` converts each to 8 bits."""

from torch import Tensor, nn
from torch.nn import functional


class Convolution(nn.Module):
    """A convolution with batch normalization, and a ReLU unless it is `linear`."""

    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, size: int = 3, *, linear: bool = False
    ) -> None:
        super().__init__()
        padding = size // 2 if size % 2 else 0
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
        self.normalization = nn.BatchNorm2d(outputs, momentum=0.02)
        self.linear = linear

    def forward(self, features: Tensor) -> Tensor:
        features = self.normalization(self.convolution(features))
        return features if self.linear else features.relu_()


class Add(nn.Module):
    """The ReLU of a sum."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (first + second).relu_()


class Upsample(nn.Module):
    """Repeat each cell 2×2 times, and crop the result to the size of `reference`."""

    def forward(self, features: Tensor, reference: Tensor) -> Tensor:
        rows, columns = reference.shape[2:]
        return functional.interpolate(features, scale_factor=2.0)[:, :, :rows, :columns]


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Convolution(channels, channels)
        self.second = Convolution(channels, channels, linear=True)
        self.add = Add()

    def forward(self, features: Tensor) -> Tensor:
        return self.add(features, self.second(self.first(features)))


class Merge(nn.Module):
    """Add a coarser level's features to those of the level above it."""

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.project = Convolution(coarse_channels, fine_channels, size=1, linear=True)
        self.upsample = Upsample()
        self.add = Add()

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.add(fine, self.upsample(self.project(coarse), fine))
