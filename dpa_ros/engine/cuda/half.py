"""Any PyTorch network, made quick for a CUDA graph with no compiler."""

from __future__ import annotations

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.engine.matrix_products import as_matrix_products
from dpa_ros.model.encoder import ConvNorm
from dpa_ros.model.vit import QuickGelu, VitBlock

_CONVOLUTIONS_1D = (nn.Conv1d, nn.ConvTranspose1d)
_MULTIPLIERS = (*_CONVOLUTIONS_1D, nn.Linear, nn.Conv2d, nn.MultiheadAttention)

Swaps = dict[nn.Module | Tensor, nn.Module | Tensor]


class InHalf(nn.Module):
    """A copy of a network, on `device`. Its products take fp16 operands. Its residual stream and output are fp32.

    It is recorded in a graph, so the network must neither wait for the GPU nor draw random numbers.
    """

    autocasts = True

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # Parts are swapped as they are copied, so no second set of fp32 weights is ever held.
        swaps: dict[int, object] = {}
        layers = [network]
        for layer in layers:  # which grows, so that the outermost swap of a part is the one that counts
            for old, new in self._swaps(layer).items():
                swaps.setdefault(id(old), new)
            layers += [] if id(layer) in swaps else layer.children()
        self.network = copy.deepcopy(network, swaps).to(device)
        swaps.clear()  # or it would hold each convolution's weight beside the product's
        as_matrix_products(self.network, keep_windows=not self.autocasts)

    def _swaps(self, layer: nn.Module) -> Swaps:
        if type(layer) is ConvNorm and isinstance(layer.norm, nn.BatchNorm2d):
            folded = fuse_conv_bn_eval(layer.conv, layer.norm)
            folded.weight, folded.bias = map(self._half, list(folded.parameters()))
            return {layer: folded}
        weights = layer.parameters(recurse=False) if isinstance(layer, _MULTIPLIERS) else ()
        return {weight: self._half(weight) for weight in weights}

    def _half(self, weight: Tensor) -> nn.Parameter:
        half = to_half(weight.detach(), self._device)
        return nn.Parameter(half.to(memory_format=torch.channels_last) if half.ndim == 4 else half, requires_grad=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        # A cast that autocast kept from before a capture would not be in the graph.
        with torch.autocast(self._device.type, torch.half, enabled=self.autocasts, cache_enabled=False):
            return self.network(*inputs).float()


class UnetInHalf(InHalf):
    """Only the convolutions take fp16: for the small linear layers, converting costs more than it saves."""

    autocasts = False

    def __init__(self, network: nn.Module, device: torch.device, unrounded_layer_size: int = 0) -> None:
        """Convolutions of up to that many weights stay in fp32."""
        self._unrounded = unrounded_layer_size
        super().__init__(network, device)

    def _swaps(self, layer: nn.Module) -> Swaps:
        if isinstance(layer, nn.GroupNorm):
            return {layer: _GroupNorm(layer)}
        is_rounded = isinstance(layer, _CONVOLUTIONS_1D) and layer.weight.numel() > self._unrounded
        return super()._swaps(layer) if is_rounded else {}


class VitInHalf(InHalf):
    """With `kernels`, each norm gives fp16 at once. At a few hundred tokens, a cast takes as long as a norm."""

    def __init__(self, network: nn.Module, device: torch.device, kernels: Kernels | None = None) -> None:
        self._kernels = kernels
        super().__init__(network, device)

    def _swaps(self, layer: nn.Module) -> Swaps:
        swaps = super()._swaps(layer)
        if isinstance(layer, VitBlock) and self._kernels:
            swaps |= {norm: _LayerNorm(norm, self._kernels) for norm in (layer.attention_norm, layer.mlp_norm)}
        if isinstance(layer, VitBlock) and isinstance(layer.activation, QuickGelu):
            # Between scaled weights it is SiLU, which is one kernel and not three.
            swaps |= {weight: self._half(weight * QuickGelu.SCALE) for weight in layer.expand.parameters()}
            swaps[layer.reduce.weight] = self._half(layer.reduce.weight / QuickGelu.SCALE)
            swaps[layer.activation] = nn.SiLU()
        return swaps


def vit_with_our_norms(network: nn.Module, size: tuple[int, int, int], kernels: Kernels) -> VitInHalf:
    return VitInHalf(network, kernels.device, kernels)


class _LayerNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self._epsilon = kernels, norm.eps
        self._affine = torch.stack([norm.weight, norm.bias], dim=1).detach().to(kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        output, width = x.new_empty(x.shape, dtype=torch.half), x.shape[-1]
        launch = abi.LayerNormLaunch(
            values=x.float().contiguous(),
            affine=self._affine,
            output=output,
            tokens=x.numel() // width,
            width=width,
            epsilon=self._epsilon,
        )
        self._kernels.launch("layer_norm", launch)
        return output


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
