"""Any PyTorch network, made quick for a CUDA graph with no compiler."""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.engine.matrix_products import as_matrix_products
from dpa_ros.model.encoder import ConvNorm
from dpa_ros.model.unet import Unet
from dpa_ros.model.vit import QuickGelu, VitBlock

_CONVOLUTIONS_1D = (nn.Conv1d, nn.ConvTranspose1d)
_MULTIPLIERS = (*_CONVOLUTIONS_1D, nn.Linear, nn.Conv2d, nn.MultiheadAttention)


class InHalf(nn.Module):
    """A copy of a network, on `device`. Its products take fp16 operands. Its residual stream and output are fp32.

    It is recorded in a graph, so the network must neither wait for the GPU nor draw random numbers.
    """

    def __init__(self, network: nn.Module, device: torch.device, unrounded_layer_size: int = 0) -> None:
        """A UNet's convolutions of up to that many weights stay in fp32."""
        super().__init__()
        # Only a UNet's convolutions take fp16: for its small linear layers, converting costs more than it saves.
        self._device, self._is_unet = device, type(network) is Unet
        # Parts are swapped as they are copied, so no second set of fp32 weights is ever held.
        swapped: dict[int, object] = {}

        def swap_within(layer: nn.Module) -> None:
            if type(layer) is ConvNorm and isinstance(layer.norm, nn.BatchNorm2d):
                folded = swapped[id(layer)] = fuse_conv_bn_eval(layer.conv, layer.norm)
                folded.weight, folded.bias = (_half(weight, device) for weight in folded.parameters())
                return
            if self._is_unet and isinstance(layer, nn.GroupNorm):
                swapped[id(layer)] = _GroupNorm(layer)
            if self._is_unet and isinstance(layer, _CONVOLUTIONS_1D) and layer.weight.numel() <= unrounded_layer_size:
                return
            if isinstance(layer, _CONVOLUTIONS_1D if self._is_unet else _MULTIPLIERS):
                swapped.update({id(weight): _half(weight, device) for weight in layer.parameters(recurse=False)})
            for child in layer.children():
                swap_within(child)
            if type(layer) is VitBlock and isinstance(layer.activation, QuickGelu):
                # Between scaled weights it is SiLU, which is one kernel and not three.
                swapped[id(layer.activation)], up, down = nn.SiLU(), QuickGelu.SCALE, 1 / QuickGelu.SCALE
                for weight, scale in ((layer.expand.weight, up), (layer.expand.bias, up), (layer.reduce.weight, down)):
                    swapped[id(weight)] = _half(weight * scale, device)

        swap_within(network)
        self.network = copy.deepcopy(network, swapped).to(device)
        swapped.clear()  # or it would hold each convolution's weight beside the product's
        as_matrix_products(self.network, keep_windows=self._is_unet)

    def forward(self, *inputs: Tensor) -> Tensor:
        # A cast that autocast kept from before a capture would not be in the graph.
        with torch.autocast(self._device.type, torch.half, enabled=not self._is_unet, cache_enabled=False):
            return self.network(*inputs).float()


class _GroupNorm(nn.Module):
    """On (B, channels, rows), in two kernels where PyTorch's own takes three."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self._groups, self._eps = norm.num_groups, norm.eps
        self.weight, self.bias = (nn.Parameter(p.detach()[:, None], requires_grad=False) for p in norm.parameters())

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(len(x), self._groups, -1)
        standardised = F.layer_norm(groups, groups.shape[2:], eps=self._eps).view(x.shape)
        return torch.addcmul(self.bias, standardised, self.weight)


def _half(weight: Tensor, device: torch.device) -> nn.Parameter:
    half = to_half(weight.detach(), device)
    return nn.Parameter(half.to(memory_format=torch.channels_last) if half.ndim == 4 else half, requires_grad=False)
