"""Nearest-neighbour upsampling, whether it is fused or left to ATen."""

import pytest
import torch
import torch.nn.functional as F
from conftest import check


@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling_gives_eagers_values_and_gradients(dynamic):
    def function(line, image, volume):
        return (
            F.interpolate(line, scale_factor=4.0, mode="nearest-exact"),
            F.interpolate(line, scale_factor=2.1),
            F.interpolate(image.sin(), scale_factor=(2.0, 4.0)) + 1,
            F.interpolate(image, size=(3 * image.shape[2], image.shape[3])),
            F.interpolate(volume, scale_factor=2.0),
        )

    image = torch.randn(2, 20, 3, 7).to(memory_format=torch.channels_last)
    tensors = torch.randn(2, 3, 9), image, torch.randn(1, 2, 3, 1, 5)
    check(function, *(tensor.requires_grad_() for tensor in tensors), dynamic=dynamic)
