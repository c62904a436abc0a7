"""Describe the steps of a sample in words."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from augctl.core.grouping import group_by_key
from augctl.core.step import IntensityStep, Step
from augctl.core.strings import format_count

# By operation: its name in prose, and a template of its sampled values, whose fields are the step's keys.
OPERATION_TEXTS = {
    "flip": ("flip", "along {axes}"),
    "transpose": ("transposition", "of {axes}"),
    "rot90": ("right-angle rotation", "by {turns} \u00d7 90° in the plane of {axes}"),
    "shift": ("translation", "by ({voxels}) voxels"),
    "rotate": ("rotation", "by {degrees}"),
    "scale": ("scaling", "by a factor of {factor}"),
    "shear": ("shear", "by {degrees}"),
    "elastic": ("elastic deformation", "of up to {nodes} voxels at its nodes"),
    "simard": ("deformation by smoothed noise", "with a standard deviation of {size} voxels"),
    "crop": ("crop", "to ({size}) voxels from ({start})"),
    "resample": ("resampling", "to {step} times the voxel size"),
    "gamma": ("gamma correction", "with exponent {gamma}"),
    "curve": ("smooth intensity curve", ""),
    "brightness": ("brightness change", "by a factor of {factor}"),
    "contrast": ("contrast change", "by a factor of {factor}"),
    "invert": ("intensity inversion", ""),
    "window_shift": ("soft-tissue shift", "by {hu} HU"),
    "random_contrast": ("random contrast", "from up to {clusters} intensity clusters"),
    "noise": ("Gaussian noise", "of relative strength {std}"),
    "rician": ("Rician noise", "of relative strength {std}"),
    "cutout": ("occlusion", "of {boxes}"),
    "blur": ("Gaussian blur", "with sigma {sigma} voxels"),
    "sharpen": ("sharpening", "by {amount}"),
    "low_resolution": ("resolution loss", "by a factor of {factor}"),
    "bias_field": ("bias field", "of order {order}"),
    "motion": ("motion artefact", "from {moves} along {axis}"),
    "ghosting": ("ghosting", "with {ghosts} ghosts of strength {strength} along {axis}"),
    "spike": ("k-space spike", "of strength {strength}"),
    "gibbs": ("Gibbs ringing", "from keeping {keep} of the frequencies"),
    "hue_saturation": ("hue and saturation change", "by {hue}° and a factor of {saturation}"),
    "stain": ("stain variation", "by factors of {factor}"),
    "pca_colour": ("principal-component colour shift", ""),
    "carvemix": ("CarveMix", "{pieces} from {donor}"),
    "splice": ("splice", "with half of {donor}"),
    "cutmix": ("CutMix", "of the box from ({start}) to ({stop}) of {donor}"),
    "mixup": ("mixup", "with {donor} at weight {weight}"),
}


def describe_steps(steps: Sequence[Step], is_2d: bool) -> Iterator[str]:
    """Yield a phrase for each operation. Those whose values differ by channel have one for each set."""
    for _, group in groupby(steps, lambda step: step.op):
        steps_by_text = group_by_key(group, lambda step: _describe_step(step, is_2d))
        for text, equal_steps in steps_by_text.items():
            channels = [step.channel for step in equal_steps if isinstance(step, IntensityStep)]
            yield (
                f"{text} in channel {format_value(channels)}" if channels and len(steps_by_text) > 1 else text
            )


def _describe_step(step: Step, is_2d: bool) -> str:
    fields = {field.encode_name: getattr(step, field.name) for field in msgspec.structs.fields(step)}
    name, template = OPERATION_TEXTS[step.op]
    if is_2d:
        template = template.replace(" voxel", " pixel")
        fields |= {key: fields[key][:2] for key in ("voxels", "start", "stop", "size") if key in fields}
    values = {key: _format_field(step.op, key, fields) for key in fields if f"{{{key}}}" in template}
    text = f"{name} {template.format_map(values)}".strip().removesuffix(" about z" if is_2d else "")
    if step.op == "brightness" and fields["shift"]:
        text += f" and an offset of {format_value(fields['shift'])} standard deviations"
    return f"{text}, limited to a few HU" if fields.get("gentle") else text


def _format_field(operation_name: str, key: str, fields: Mapping[str, Any]) -> str:
    value = fields[key]
    match operation_name, key:
        case "rotate" | "shear", _:
            angles = value if isinstance(value, dict) else dict(zip("xyz", value, strict=True))
            preposition = "in" if isinstance(value, dict) else "about"
            return ", ".join(f"{format_value(v)}° {preposition} {k}" for k, v in angles.items() if v) or "0°"
        case "elastic", _:
            return format_value(
                max(abs(v) for volume in value for plane in volume for row in plane for v in row)
            )
        case (("scale" | "resample" | "blur" | "simard"), _):  # An axis that is not transformed is omitted.
            neutral_value = 1 if operation_name in ("scale", "resample") else 0
            return format_value(list(dict.fromkeys(v for v in value if v != neutral_value)) or neutral_value)
        case "cutout", _:
            return "1 box" if len(value) == 1 else f"{len(value)} boxes"
        case "motion", "moves":
            return format_count(len(value), "movement")
        case "carvemix", "pieces" if not value:
            return f"pastes the region within λ = {format_value(fields['lambda_mm'])} mm of the lesion"
        case "carvemix", "pieces":
            is_replacing = any(piece.replaces for piece in value)
            return (
                "replaces a lesion with one" if is_replacing else f"adds {format_count(len(value), 'lesion')}"
            )
    return format_value(value)


def format_value(value: Any) -> str:
    """Format a number with up to three significant digits, or a sequence with commas."""
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    if isinstance(value, int | float):
        return (f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "\u2212")
    return str(value)
