"""Small checkpoints as UMI writes them, and their conditioning by PyTorch's own layers, apart from the package's."""

import itertools
import re

import numpy as np
import torch
import torch.nn.functional as F
from checkpoint_writers import SMALL_UNET, network, resnet_weights, stanford_statistics, unet_weights, write_stanford
from torch import nn

from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.spec import EncoderSpec

CLIP, PLAIN, RESNET = "vit_small_patch16_clip_224.openai", "vit_tiny_patch8_224", "resnet18.a1_in1k"
HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
JITTER = {"_target_": "torchvision.transforms.ColorJitter", "brightness": 0.3}
WIDTH = 48


class Umi:
    """Change `policy`, `task` or `weights`, then `write`. `steps` are by input, and `options` are the encoder's."""

    def __init__(self, model_name=CLIP, arms=1, size=(64, 64), steps=None, ratio=0.9, norm="batch", **options):
        self.ratio, self._random = ratio, torch.Generator().manual_seed(0)
        shapes = {}
        for arm in reversed(range(arms)):
            shapes |= {f"robot{arm}_gripper_width": [1], f"camera{arm}_rgb": [3, *size]}
            for other in ("", f"_wrt{1 - arm}") if arms == 2 else ("",):
                shapes |= {f"robot{arm}_eef_rot_axis_angle{other}": [6], f"robot{arm}_eef_pos{other}": [3]}
        if arms == 1:
            shapes["robot0_eef_rot_axis_angle_wrt_start"] = [6]
        timing = {"down_sample_steps": 3, "latency_steps": 0}
        self.inputs = {
            name: {"shape": shape, "type": "rgb" if len(shape) == 3 else "low_dim", **timing}
            | {"horizon": (steps or {}).get(name, 2), "ignore_by_policy": name in options.get("ignored", ())}
            for name, shape in shapes.items()
        }
        options.pop("ignored", None)
        shape_meta = {"obs": self.inputs, "action": {"shape": [10 * arms], "horizon": 16, **timing}}
        self.encoder = {
            "_target_": "diffusion_policy.model.vision.timm_obs_encoder.TimmObsEncoder",
            "shape_meta": shape_meta,
            "model_name": model_name,
            "transforms": [{"type": "RandomCrop", "ratio": ratio}, JITTER] if ratio else None,
            "global_pool": "",
            "feature_aggregation": "attention_pool_2d",
            **dict.fromkeys(("pretrained", "use_group_norm", "imagenet_norm"), True),
            **options,
        }
        self.task = {"pose_repr": {"obs_pose_repr": "relative", "action_pose_repr": "relative"}}
        self.policy = {
            "_target_": "diffusion_policy.policy.diffusion_unet_timm_policy.DiffusionUnetTimmPolicy",
            "shape_meta": shape_meta,
            "obs_encoder": self.encoder,
            "noise_scheduler": {"_target_": "diffusers.DDIMScheduler", "num_train_timesteps": 50},
            "num_inference_steps": 3,
            "down_dims": list(SMALL_UNET.widths),
            "diffusion_step_embed_dim": SMALL_UNET.time_size,
            "input_pertub": 0.1,
        }
        self.weights, self._resnets = {"_dummy_variable": torch.empty(0)}, {}
        self._add_backbones(size if ratio is None else (size[0],) * 2, norm)
        for name, entry in self.inputs.items():
            count = entry["shape"][0] if entry["type"] == "low_dim" else 1
            self.weights |= stanford_statistics(name, [-1] * count, [1 if entry["type"] == "rgb" else 3] * count)
        still = np.tile([0, 0, 0, 1, 0, 0, 0, 1, 0, 0.04], arms)
        self.weights |= stanford_statistics("action", (still - 0.03).tolist(), (still + 0.03).tolist())
        blank = {name: np.zeros(shape, np.uint8) for name, shape in self.observation_shapes().items()}
        self.unet = network({"features": len(self.conditioning(blank))}, 10 * arms, obs_steps=1).unet
        self.weights |= unet_weights(self.unet, "model.")

    def write(self, path):
        return write_stanford(path, self.policy, True, self.task, ema_model=self.weights)

    def observation_shapes(self):
        return {name: (entry["horizon"], *entry["shape"][1:], entry["shape"][0]) for name, entry in self.inputs.items()}

    def _draw(self, key, *shape, around=0.0):
        spread = 0.2 if len(shape) == 1 else 1.5 * (np.prod(shape[1:]) if key.endswith("weight") else 9) ** -0.5
        self.weights[f"obs_encoder.{key}"] = around + spread * torch.randn(shape, generator=self._random)

    def _draw_layer(self, name, *shape):
        self._draw(f"{name}weight", *shape, around=float(len(shape) == 1))
        self._draw(f"{name}bias", shape[0])

    def _add_backbones(self, size, norm):
        name, shrink = self.encoder["model_name"], self.encoder.get("downsample_ratio", 32)
        for index, camera in enumerate(name for name in self.inputs if name.endswith("_rgb")):
            seed, prefix = 0 if self.encoder.get("share_rgb_model") else index, f"key_model_map.{camera}."
            self._random.manual_seed(seed)
            if name.startswith("vit"):
                self._add_vit(prefix, name, size)
            else:
                spec = EncoderSpec(18, 16, norm, levels=4 if shrink == 32 else 3)
                self._resnets[camera] = resnet = network({"x": (*size, 0)}, encoders=[spec], seed=seed).encoders[0]
                self.weights |= resnet_weights(resnet, f"obs_encoder.{prefix}", numbered=True)
        if self._resnets:
            self._add_aggregation(4 * shrink, size[0] // shrink * (size[1] // shrink))

    def _add_vit(self, prefix, name, size):
        patch = int(name.split("patch")[1].split("_")[0])
        self._draw(f"{prefix}cls_token", 1, 1, WIDTH)
        self._draw(f"{prefix}pos_embed", 1, 1 + size[0] // patch * (size[1] // patch), WIDTH)
        self._draw_layer(f"{prefix}patch_embed.proj.", WIDTH, 3, patch, patch)
        self._draw_layer(f"{prefix}norm.", WIDTH)
        if "clip" in name:
            del self.weights[f"obs_encoder.{prefix}patch_embed.proj.bias"]
            self._draw_layer(f"{prefix}norm_pre.", WIDTH)
        for key in ("cls_token", "pos_embed"):  # so small that the norms' epsilon matters
            self.weights[f"obs_encoder.{prefix}{key}"] *= 0.01
        layers = {"norm1": (), "norm2": (), "attn.proj": (WIDTH,), "mlp.fc2": (80,)}
        shapes = {layer: (WIDTH, *rest) for layer, rest in layers.items()}
        for block in range(2):
            for layer, shape in (shapes | {"attn.qkv": (3 * WIDTH, WIDTH), "mlp.fc1": (80, WIDTH)}).items():
                self._draw_layer(f"{prefix}blocks.{block}.{layer}.", *shape)

    def _add_aggregation(self, channels, positions):
        match self.encoder["feature_aggregation"]:
            case "soft_attention":
                self._draw("attention.0.weight", 1, channels)
            case "spatial_embedding":
                self._draw("spatial_embedding", positions, channels)
            case "attention_pool_2d":
                self._draw("attention_pool_2d.positional_embedding", 1 + positions, channels)
                for letter in "qkvc":
                    self._draw_layer(f"attention_pool_2d.{letter}_proj.", channels, channels)
            case "transformer":
                self._draw("position_embedding", 1 + positions, channels)
                for key, weight in _aggregation_transformer(channels).state_dict().items():
                    self._draw(f"aggregation_transformer.{key}", *weight.shape, around=float("norm" in key))

    def _under(self, prefix):
        prefix = f"obs_encoder.{prefix}"
        return {key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)}

    @torch.no_grad()
    def conditioning(self, observation):
        cameras, vectors = [], []
        for name, entry in sorted(self.inputs.items()):
            if entry["type"] == "rgb":
                images = self._transformed(torch.tensor(observation[name]).permute(0, 3, 1, 2) / 255)
                cameras.append(self._resnet(name, images) if self._resnets else self._vit(name, images))
            elif not entry["ignore_by_policy"]:
                vectors.append((torch.tensor(observation[name]).float() - 1) / 2)
        return torch.cat([part.flatten() for part in cameras + vectors])

    def _transformed(self, images):
        if self.ratio is None:
            return images
        height, width = images.shape[2:]
        side = int(height * self.ratio)
        square = images.narrow(2, round((height - side) / 2), side).narrow(3, round((width - side) / 2), side)
        return F.interpolate(square, (height, height), mode="bilinear", antialias=True)

    def _vit(self, camera, images):
        name, weights = self.encoder["model_name"], self._under(f"key_model_map.{camera}.")
        epsilon, kernel = 1e-5 if "clip" in name else 1e-6, weights["patch_embed.proj.weight"]

        def norm(x, name):
            return F.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon)

        x = F.conv2d(images, kernel, weights.get("patch_embed.proj.bias"), kernel.shape[2]).flatten(2).transpose(1, 2)
        x = torch.cat([weights["cls_token"].repeat(len(x), 1, 1), x], 1) + weights["pos_embed"]
        x = (norm(x, "norm_pre") if "clip" in name else x).transpose(0, 1)
        activation = (lambda x: x * (1.702 * x).sigmoid()) if "quickgelu" in name else "gelu"
        renamed = {"attn.qkv.": "self_attn.in_proj_", "attn.proj.": "self_attn.out_proj.", "mlp.fc": "linear"}
        for block in range(2):
            own = self._under(f"key_model_map.{camera}.blocks.{block}.")
            for old, new in renamed.items():
                own = {key.replace(old, new): value for key, value in own.items()}
            heads = HEADS[name.split("_")[1]]
            layer = nn.TransformerEncoderLayer(WIDTH, heads, 80, 0, activation, epsilon, norm_first=True)
            layer.load_state_dict(own)
            x = layer(x)
        return norm(x, "norm")[0]

    def _resnet(self, camera, images):
        resnet = self._resnets[camera]
        x = nn.Sequential(resnet.stem, nn.ReLU(), nn.MaxPool2d(3, 2, 1), *resnet.layers)(images).flatten(2)
        weights, channels = self._under(""), x.shape[1]
        match self.encoder["feature_aggregation"]:
            case "avg":
                return x.mean(2)
            case "max":
                return x.max(2).values
            case "soft_attention":
                return torch.einsum("ncp,np->nc", x, (weights["attention.0.weight"] @ x)[:, 0].softmax(1))
            case "spatial_embedding":
                return torch.einsum("ncp,pc->nc", x, weights["spatial_embedding"]) / x.shape[2]
            case "transformer":
                transformer = _aggregation_transformer(channels)
                transformer.load_state_dict(self._under("aggregation_transformer."))
                return transformer(F.pad(x, (1, 0)).transpose(1, 2) + weights["position_embedding"])[:, 0]
        pool, attention = self._under("attention_pool_2d."), nn.MultiheadAttention(channels, channels // 64)
        for kind in ("weight", "bias"):
            getattr(attention, f"in_proj_{kind}").copy_(torch.cat([pool[f"{each}_proj.{kind}"] for each in "qkv"]))
            getattr(attention.out_proj, kind).copy_(pool[f"c_proj.{kind}"])
        x = torch.cat([x.mean(2, keepdim=True), x], 2).permute(2, 0, 1) + pool["positional_embedding"][:, None]
        return attention(x, x, x)[0][0]


def _aggregation_transformer(channels):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(channels, 4, 32, 0), 4, enable_nested_tensor=False)


def write_umi(path, *arguments, **options):
    return Umi(*arguments, **options).write(path)


def initial_config(checkpoint, folder):
    """What `dpa init` writes, with a topic typed wherever it left one empty."""
    path, numbers = folder / "robot.yaml", itertools.count()
    assert main(["init", str(checkpoint), str(path), "--overwrite"]) == 0
    path.write_text(re.sub(r"(?m) topic:$", lambda _: f" topic: topic_{next(numbers)}", path.read_text()))
    return read_config(path)
