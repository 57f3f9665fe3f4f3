"""The model, its optimizer and its moving average, and one update of all three."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dpa_ros.engine.cuda.graphs import capture, rehearse
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import signal_powers
from dpa_ros.pusht.train import recipe
from dpa_ros.pusht.train.batches import Batches
from dpa_ros.spec import PolicySpec

logger = logging.getLogger(__name__)

_OPTIMIZER_STATE = ("step", "exp_avg", "exp_avg_sq")
# cuDNN picks its algorithms and the optimizer makes its state in these, which a capture would not allow.
_PLAIN_CALLS = 3


class Learner:
    def __init__(self, spec: PolicySpec, batches: Batches, seed: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._model = DiffusionPolicy(spec).to(device)
        self.average = copy.deepcopy(self._model).requires_grad_(False).eval()
        self._weights: list[Tensor] = list(self._model.parameters())
        self._averages: list[Tensor] = list(self.average.parameters())
        # As a tensor, the learning rate can change between replays of a graph.
        self._optimizer = torch.optim.AdamW(
            self._weights,
            lr=torch.zeros((), device=device),
            betas=recipe.BETAS,
            weight_decay=recipe.WEIGHT_DECAY,
            fused=on_gpu,
            capturable=on_gpu,
        )
        self.rate_factor = 1.0  # of the recipe's learning rate
        self._batches = batches
        self._powers = signal_powers(spec.sampler).to(device)
        self._bfloat16 = on_gpu and torch.cuda.get_device_capability(device)[0] >= 8
        self._loss_sum, self._losses = torch.zeros((), device=device), 0
        self._descend: Callable[[], None] = Graphed(self._gradient_step) if on_gpu else self._gradient_step

    def start_from(self, trained: DiffusionPolicy) -> None:
        for model in (self._model, self.average):
            model.load_state_dict(trained.state_dict())
        self.rate_factor = recipe.TRAINED_RATE_FACTOR

    def update(self, number: int, progress: float) -> None:
        """Queues update `number`, counted from 0, without waiting for the device."""
        self._batches.draw(number)
        self._optimizer.param_groups[0]["lr"].fill_(self.rate_factor * recipe.learning_rate(number, progress))
        self._descend()
        self._losses += 1
        get_ema_multi_avg_fn(recipe.ema_decay(number))(self._averages, self._weights, None)

    def take_loss(self) -> float:
        """The mean loss since the last call. Waits for the device."""
        loss, self._losses = self._loss_sum.item() / self._losses, 0
        self._loss_sum.zero_()
        return loss

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for (name, weight), average in zip(self._model.named_parameters(), self._averages, strict=True):
            tensors |= {f"weight.{name}": weight, f"average.{name}": average}
            tensors |= {f"{part}.{name}": self._optimizer.state[weight][part] for part in _OPTIMIZER_STATE}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes up what `state` gave, before the first update."""
        names = [name for name, _ in self._model.named_parameters()]
        self._model.load_state_dict({name: tensors[f"weight.{name}"] for name in names})
        self.average.load_state_dict({name: tensors[f"average.{name}"] for name in names})
        moments = [{part: tensors[f"{part}.{name}"].clone() for part in _OPTIMIZER_STATE} for name in names]
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(enumerate(moments))})

    def _gradient_step(self) -> None:
        observation, actions = self._batches.gather()
        timesteps, noise = self._batches.timesteps, self._batches.noise
        power = self._powers[timesteps][:, None, None]
        signal_share, noise_share = power.sqrt(), (1 - power).sqrt()
        self._optimizer.zero_grad(set_to_none=True)
        with torch.autocast(actions.device.type, torch.bfloat16, enabled=self._bfloat16, cache_enabled=False):
            conditioning = self._model.features(observation).flatten(1)
            output = self._model.unet(signal_share * actions + noise_share * noise, timesteps, conditioning)
        targets = {"epsilon": noise, "sample": actions, "v_prediction": signal_share * noise - noise_share * actions}
        loss = F.mse_loss(output.float(), targets[self._model.spec.sampler.prediction])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, recipe.MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._loss_sum += loss.detach()


class Graphed:
    """Runs `work` once a call, as one CUDA graph: a small model otherwise waits on Python between its kernels.

    It must read and write only tensors that stay in place, and never wait for the GPU.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._calls == _PLAIN_CALLS:
            self._graph = self._capture()
        if self._calls < _PLAIN_CALLS:
            rehearse(self._work, self._stream)
        elif self._graph is None:
            self._work()
        else:
            self._graph.replay()
        self._calls += 1

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        try:
            graph = capture(self._work, self._stream)
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            logger.warning("Training with plain updates, which are slower: the CUDA graph's capture failed (%s)", cause)
            return None
        logger.info("Each update is one CUDA graph")
        return graph
