"""Say what a checkpoint expects and gives."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence

from dpa_ros.cli import arguments
from dpa_ros.spec import (
    ActionSpec,
    DitSpec,
    EncoderSpec,
    ImageInput,
    PolicySpec,
    TransformerSpec,
    UnetSpec,
    VectorInput,
    VitSpec,
)
from dpa_ros.util.text import printable

_SAMPLERS = {"ddpm": "DDPM", "ddim": "DDIM", "dpm++": "DPM-Solver++(2M)", "euler": "Euler", "rk4": "RK4"}
_PREDICTIONS = {"epsilon": "the noise", "sample": "the clean actions", "v_prediction": "the velocity"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    parser.add_argument("--dataset", metavar="DIR", help=arguments.DATASET)
    parser.add_argument("--task", help=f"{arguments.TASK}: say how many tokens it takes")


def run(args: argparse.Namespace) -> int:
    from dpa_ros.checkpoint import load_checkpoint
    from dpa_ros.checkpoint.pitfalls import find_pitfalls, find_sampler_pitfalls
    from dpa_ros.policy import check_task
    from dpa_ros.replay.lerobot.training import find_demonstrations, take_frame_sizes

    model, family, path = checkpoint = load_checkpoint(args.checkpoint, warn_of_pitfalls=False)
    take_frame_sizes(checkpoint, args.dataset)
    shown = find_demonstrations(checkpoint, args.dataset, with_motion=False)
    total, denoiser = (sum(weight.numel() for weight in part.parameters()) for part in (model, model.denoiser))
    pitfalls = [*find_pitfalls(model), *find_sampler_pitfalls(model.spec.sampler)]
    check_task(model, args.task, is_needed=False)
    lines = [
        f"{family} checkpoint: {path}",
        *([f"Data set: {shown.place}, at {shown.rate:g} Hz"] if shown else []),
        *_describe(model.spec, shown.input_names if shown else {}, shown.action_names if shown else ()),
        *([f"The task takes {len(model.text.tokens(args.task))} tokens."] if model.text and args.task else []),
        "",
        f"Size: {total / 1e6:.3g} M parameters, {denoiser / 1e6:.3g} M of them in the {_denoiser_name(model.spec)}; "
        f"{4 * total / 1e6:,.1f} MB in float32, {path.stat().st_size / 1e6:,.1f} MB on disk.",
        *(line for pitfall in pitfalls for line in ("", f"Warning: {pitfall}.")),
    ]
    for line in lines:
        print(printable(line))
    return 0


def _describe(spec: PolicySpec, input_names: Mapping[str, Sequence[str]], action_names: Sequence[str]) -> Iterator[str]:
    yield ""
    most = "up to " if any(spec.steps_of(item) < spec.obs_steps for item in spec.inputs) else ""
    yield f"It expects {most}the last {_count(spec.obs_steps, 'observation')}, oldest first, of:"
    for item in spec.inputs:
        shape = spec.input_shape(item)
        if isinstance(item, ImageInput):
            yield f"  {item.name}: RGB frames of {_sides(item.size)} (height x width), uint8 {shape}, from 0 to 255"
            yield f"    {_image_path(spec, item)}"
        else:
            yield f"  {item.name}: {_count(item.size, 'value')}, float {shape}"
            yield from _meaning(item)
            yield from _ranges(item, input_names.get(item.name, ()))
        if item.spacing != 1 and spec.steps_of(item) > 1:
            yield f"    its steps are {item.spacing:g} control periods apart"
    if text := spec.text:
        yield f"  and a task: its instruction, of up to {text.length if text.truncates else text.positions} tokens"
        yield f"    CLIP's text tower with width {text.width} and {_count(text.depth, 'block')}"
    yield ""
    yield (
        f"It gives {_count(spec.action_steps, 'action')} of {_count(spec.action_dim, 'value')}, "
        f"float32 {spec.action_steps, spec.action_dim}: rows {spec.first_action} to "
        f"{spec.first_action + spec.action_steps - 1} of a horizon of {spec.horizon}."
    )
    yield from _meaning(spec.action)
    yield from _ranges(spec.action, action_names)
    if spec.action.anchored:
        anchored = [action_names[column] if action_names else str(column) for column in spec.action.anchored]
        yield f"    [{', '.join(anchored)}] are predicted as offsets, and the newest {spec.action.anchor} is added"

    sampler = spec.sampler
    yield ""
    how = ", for flow matching"
    if not sampler.is_flow:
        clipping = f"clipped at {sampler.clip:g}" if sampler.clip else "not clipped"
        how = f" (trained with {sampler.train_steps}), {sampler.beta_schedule} schedule, {clipping}"
        how += f"; the {_denoiser_name(spec)} predicts {_PREDICTIONS[sampler.prediction]}"
    yield f"Sampler: {_SAMPLERS[sampler.kind]}, {_count(sampler.steps, 'step')}{how}."
    observed = "observations inpainted" if spec.inpaint else f"conditioned on {spec.conditioning_size} values"
    yield f"{_denoiser(spec.denoiser)}, {observed}."


def _denoiser_name(spec: PolicySpec) -> str:
    return "UNet" if spec.unet else "transformer"


def _denoiser(part: UnetSpec | TransformerSpec | DitSpec) -> str:
    if isinstance(part, DitSpec):
        positions = " and ".join(["rotary"] * bool(part.rope_base) + ["learnt"] * part.has_positions) or "no"
        sizes = f"width {part.width}, {_count(part.layers, 'layer')}, {_count(part.heads, 'head')}"
        return f"Diffusion transformer: {sizes}, {positions} positions"
    if isinstance(part, UnetSpec):
        return (
            f"UNet: widths {'/'.join(map(str, part.widths))}, kernel {part.kernel_size}, "
            f"{_count(part.groups, 'group')}, FiLM {'with' if part.film_scale else 'without'} scale"
        )
    memory = f"a memory of {_count(part.memory_layers, 'layer')}" if part.memory_layers else "a memory"
    return (
        f"Transformer: width {part.width}, {_count(part.layers, 'layer')}, {_count(part.heads, 'head')}, "
        f"{'causal' if part.causal else 'not causal'}, with {memory if part.has_memory else 'no memory'}"
    )


def _image_path(spec: PolicySpec, camera: ImageInput) -> str:
    encoder, stages = spec.encoders[camera.encoder], []
    if camera.region:
        stages.append(f"cut to {_sides(camera.region_size)} at {camera.region_origin}")
    if camera.resized_size != camera.region_size:
        stages.append(
            f"resized to {_sides(camera.resized_size)} {'with' if camera.antialias else 'without'} antialiasing"
        )
    if camera.crop:
        stages.append(f"centre-cropped to {_sides(camera.crop)}")
    shared = sum(other.encoder == camera.encoder for other in spec.cameras) > 1
    return ", ".join([*stages, f"{'a shared ' if shared else ''}{_network(encoder)}"])


def _network(encoder: EncoderSpec | VitSpec) -> str:
    if isinstance(encoder, VitSpec):
        return (
            f"ViT with patches of {encoder.patch}, width {encoder.width}, {_count(encoder.depth, 'block')} and "
            f"{_count(encoder.heads, 'head')}, its class token"
        )
    levels = "" if encoder.levels == 4 else f" cut after {encoder.levels} levels"
    head = _count(encoder.keypoints, "keypoint") if encoder.keypoints else f"{encoder.pooling} pooling"
    return f"ResNet-{encoder.depth} with {encoder.norm.capitalize()}Norm{levels}, {head}"


def _meaning(item: VectorInput | ActionSpec) -> Iterator[str]:
    if item.parts:
        other = f", from {item.relative_to}" if isinstance(item, VectorInput) and item.relative_to else ""
        yield f"    {', '.join(item.parts)}{f' (reference: {item.reference}{other})' if item.reference else ''}"


def _ranges(item: VectorInput | ActionSpec, names: Sequence[str]) -> Iterator[str]:
    labels = [f"{name}:" for name in names] or [f"[{index}]" for index in range(item.size)]
    if item.low is not None and item.high is not None:
        for index, (low, high) in enumerate(zip(item.low, item.high, strict=True)):
            seen = f"never moved from {low:.6g}" if low == high else f"{low:.6g} to {high:.6g}"
            yield f"    {labels[index]} {seen} in training{'' if item.scale[index] else '; held still'}"
        return
    for index, (scale, offset) in enumerate(zip(item.scale, item.offset, strict=True)):
        if not scale:
            yield f"    {labels[index]} never moved in training; held still"
        elif (scale, offset) == (1, 0):
            yield f"    {labels[index]} range not stored; not normalised"
        else:
            centre, spread = (-offset / scale, 1 / scale) if isinstance(item, VectorInput) else (offset, scale)
            yield f"    {labels[index]} range not stored; typically {centre - spread:.6g} to {centre + spread:.6g}"


def _sides(size: tuple[int, int]) -> str:
    return f"{size[0]} x {size[1]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
