"""A small `multi_task_dit` folder as LeRobot saves one, and its actions worked out from the weights by their names."""

import json
import math

import torch
import torch.nn.functional as F
from checkpoint_writers import write_lerobot
from safetensors.torch import load_file

TASK, STATE, CAMERAS = "Pick up the RED cube!", "observation.state", ("observation.images.top", "observation.images.a")
_LETTERS = [chr(code) for code in range(33, 127)]
_MERGES = [("t", "h"), ("th", "e</w>"), ("u", "p</w>"), ("e", "d</w>")]
_MARKS = ["<|startoftext|>", "<|endoftext|>"]
VOCABULARY = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS), *map("".join, _MERGES), *_MARKS]
_PIECES = f"{_MARKS[0]} p i c k</w> up</w> the</w> r ed</w> c u b e</w> !</w> {_MARKS[1]}"
TOKENS = [VOCABULARY.index(piece) for piece in _PIECES.split()]
_TEXT = "observation_encoder.text_encoder."
_CONFIG = {
    "type": "multi_task_dit",
    **{"n_obs_steps": 2, "horizon": 10, "n_action_steps": 6, "objective": "diffusion", "sigma_min": 0.0},
    **{"noise_scheduler_type": "DDIM", "num_inference_steps": 4, "prediction_type": "sample", "clip_sample": False},
    **{"num_integration_steps": 3, "integration_method": "euler", "timestep_sampling_s": 0.999},
    **{"hidden_dim": 24, "num_layers": 2, "num_heads": 3, "timestep_embed_dim": 8, "dropout": 0.1},
    **{"use_rope": True, "rope_base": 100.0, "use_positional_encoding": False},
    **{"vision_encoder_name": "small-clip", "text_encoder_name": "small-clip", "tokenizer_max_length": 20},
    **{"image_resize_shape": None, "image_crop_shape": [16, 16], "use_separate_rgb_encoder_per_camera": False},
    "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": "IDENTITY", "ACTION": "IDENTITY"},
}


class Dit:
    """`options` change config.json, and `step` the tokenizer's step. CLIP's folder lies beside the checkpoint's."""

    def __init__(self, root, cameras=CAMERAS, size=(20, 24), step=(), act="quick_gelu", width=32, heads=2, **options):
        self.config, self.cameras, self.act, self.heads = _CONFIG | options, cameras, act, heads
        self.folder, self.clip = root / "pretrained_model", root / "small-clip"
        features = {STATE: {"type": "STATE", "shape": [3]}}
        features |= {name: {"type": "VISUAL", "shape": [3, *size]} for name in cameras}
        self.config |= {"input_features": features, "output_features": {"action": {"type": "ACTION", "shape": [3]}}}
        write_lerobot(self.folder, self.config, self._weights(width), {"action": {"min": [-2] * 3, "max": [2] * 3}})
        self.weights = load_file(self.folder / "model.safetensors")
        path = self.folder / "policy_preprocessor.json"
        tokenizing = {"max_length": 20, "padding": "max_length", "padding_side": "right", "truncation": True}
        tokenizing |= {"task_key": "task", "tokenizer_name": self.config["text_encoder_name"], **dict(step)}
        steps = json.loads(path.read_text())["steps"]
        path.write_text(json.dumps({"steps": [{"registry_name": "tokenizer_processor", "config": tokenizing}, *steps]}))

        self.clip.mkdir(exist_ok=True)
        tower = {"hidden_size": width, "num_attention_heads": heads, "hidden_act": act, "layer_norm_eps": 1e-5}
        (self.clip / "config.json").write_text(json.dumps({"text_config": tower, "vision_config": tower}))
        (self.clip / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(VOCABULARY)}))
        (self.clip / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in [("#version:", "0.2"), *_MERGES]))

    def _towers(self):
        if self.config["use_separate_rgb_encoder_per_camera"]:
            return [f"observation_encoder.vision_encoders.{n}.model.vision_model." for n in range(len(self.cameras))]
        return ["observation_encoder.vision_encoder.model.vision_model."] * len(self.cameras)

    def _weights(self, width):
        config, text = self.config, f"{_TEXT}text_encoder.text_model."
        size, time = config["hidden_dim"], config["timestep_embed_dim"]
        context = time + config["n_obs_steps"] * (3 + len(self.cameras) * width + size)
        layers = {f"{_TEXT}projection.": (size, width), f"{text}final_layer_norm.": (width,)}
        tables = {f"{text}embeddings.token_embedding.weight": (len(VOCABULARY), width)}
        tables[f"{text}embeddings.position_embedding.weight"] = (24, width)
        for tower in self._towers():
            layers |= {f"{tower}{norm}.": (width,) for norm in ("pre_layrnorm", "post_layernorm")}
            tables[f"{tower}embeddings.patch_embedding.weight"] = (width, 3, 8, 8)
            tables |= {f"{tower}embeddings.class_embedding": (width,)}
            tables |= {f"{tower}embeddings.position_embedding.weight": (5, width)}
        for layer in (f"{tower}encoder.layers.{index}." for tower in (text, *self._towers()) for index in range(2)):
            layers |= {f"{layer}self_attn.{name}_proj.": (width, width) for name in ("q", "k", "v", "out")}
            layers |= {f"{layer}layer_norm{n}.": (width,) for n in (1, 2)}
            layers |= {f"{layer}mlp.fc1.": (48, width), f"{layer}mlp.fc2.": (width, 48)}
        own = {"time_mlp.1.": (2 * time, time), "time_mlp.3.": (time, 2 * time)}
        own |= {"input_proj.": (size, 3), "output_proj.": (3, size)}
        for block in (f"transformer_blocks.{index}." for index in range(config["num_layers"])):
            own |= dict(zip(self._attention(block), ((3 * size, size), (size, size)), strict=True))
            own |= {f"{block}mlp.0.": (4 * size, size), f"{block}mlp.2.": (size, 4 * size)}
            own[f"{block}adaLN_modulation.1."] = (6 * size, context)
        layers |= {f"noise_predictor.{name}": shape for name, shape in own.items()}
        if config["use_positional_encoding"]:
            tables["noise_predictor.pos_embedding"] = (1, config["horizon"], size)
        random = torch.Generator().manual_seed(0)
        weights = {name: 0.3 * torch.randn(shape, generator=random) for name, shape in tables.items()}
        for name, shape in layers.items():
            weights[f"{name}weight"] = torch.randn(shape, generator=random) / shape[-1] ** 0.5 + (len(shape) == 1)
            weights[f"{name}bias"] = 0.1 * torch.randn(shape[0], generator=random)
        return weights

    def _attention(self, block):
        if self.config["use_rope"]:
            return f"{block}attn.qkv_proj.", f"{block}attn.out_proj."
        return f"{block}multihead_attn.in_proj_", f"{block}multihead_attn.out_proj."

    def _layer(self, name, x):
        weight, bias = self.weights[f"{name}weight"], self.weights[f"{name}bias"]
        return x @ weight.T + bias if weight.ndim == 2 else F.layer_norm(x, weight.shape, weight, bias)

    def _clip(self, tower, x, mask=0):
        for layer in (f"{tower}encoder.layers.{index}." for index in range(2)):
            normed = self._layer(f"{layer}layer_norm1.", x)
            parts = [self._layer(f"{layer}self_attn.{name}_proj.", normed) for name in "qkv"]
            x = x + self._layer(f"{layer}self_attn.out_proj.", _attend(*parts, self.heads, mask))
            hidden = self._layer(f"{layer}mlp.fc1.", self._layer(f"{layer}layer_norm2.", x))
            hidden = hidden * torch.sigmoid(1.702 * hidden) if self.act == "quick_gelu" else F.gelu(hidden)
            x = x + self._layer(f"{layer}mlp.fc2.", hidden)
        return x

    def conditioning(self, observation, tokens=TOKENS):
        text, weights = f"{_TEXT}text_encoder.text_model.", self.weights
        x = weights[f"{text}embeddings.token_embedding.weight"][tokens]
        x = x + weights[f"{text}embeddings.position_embedding.weight"][: len(x)]
        x = self._clip(text, x, torch.full((len(x), len(x)), -math.inf).triu(1))[-1]
        task, parts = self._layer(f"{_TEXT}projection.", self._layer(f"{text}final_layer_norm.", x)), []
        for step, state in enumerate(observation[STATE]):
            parts.append(torch.tensor(state))
            for camera, tower in zip(self.cameras, self._towers(), strict=True):
                image = torch.tensor(observation[camera][step]).permute(2, 0, 1)[None] / 255
                if size := self.config["image_resize_shape"]:
                    image = F.interpolate(image, size, mode="bilinear", antialias=True)
                top, left = ((side - 16) // 2 for side in image.shape[2:])
                kernel = weights[f"{tower}embeddings.patch_embedding.weight"]
                x = F.conv2d(image[..., top : top + 16, left : left + 16], kernel, stride=8)[0].flatten(1).T
                x = torch.cat([weights[f"{tower}embeddings.class_embedding"][None], x])
                x = self._layer(f"{tower}pre_layrnorm.", x + weights[f"{tower}embeddings.position_embedding.weight"])
                parts.append(self._clip(tower, x)[0])
            parts.append(task)
        return torch.cat(parts)

    def network(self, x, time, conditioning):
        def layer(name, x):
            return self._layer(f"noise_predictor.{name}", x)

        config, half = self.config, self.config["timestep_embed_dim"] // 2
        angles = time * 10_000 ** (-torch.arange(half) / (half - 1))
        time = F.gelu(layer("time_mlp.3.", F.gelu(layer("time_mlp.1.", torch.cat([angles.sin(), angles.cos()])))))
        x = layer("input_proj.", x) + self.weights.get("noise_predictor.pos_embedding", [0])[0]
        for block in (f"transformer_blocks.{index}." for index in range(config["num_layers"])):
            parts = layer(f"{block}adaLN_modulation.1.", F.silu(torch.cat([time, conditioning]))).view(6, -1)
            into, out_of = self._attention(block)
            normed = F.layer_norm(x, x.shape[1:], eps=1e-6) * (1 + parts[1]) + parts[0]
            base = config["use_rope"] and config["rope_base"]
            x = x + parts[2] * layer(out_of, _attend(*layer(into, normed).chunk(3, 1), config["num_heads"], 0, base))
            normed = F.layer_norm(x, x.shape[1:], eps=1e-6) * (1 + parts[4]) + parts[3]
            x = x + parts[5] * layer(f"{block}mlp.2.", F.gelu(layer(f"{block}mlp.0.", normed), approximate="tanh"))
        return layer("output_proj.", x)


def _attend(queries, keys, values, heads, mask, rope_base=None):
    queries, keys, values = (part.unflatten(1, (heads, -1)).transpose(0, 1) for part in (queries, keys, values))
    rows, size = queries.shape[1:]
    if rope_base:
        turns = torch.exp(1j * torch.arange(rows)[:, None] * rope_base ** (-torch.arange(0, size, 2) / size))
        turned = (torch.complex(*part.chunk(2, 2)) * turns for part in (queries, keys))
        queries, keys = (torch.cat([part.real, part.imag], 2) for part in turned)
    return ((queries @ keys.mT / size**0.5 + mask).softmax(2) @ values).transpose(0, 1).flatten(1)
