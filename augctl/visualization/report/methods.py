"""Generate a paragraph for a paper's methods section, and its references, from a manifest."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from augctl.core.limits import MAX_BALANCE_FACTOR
from augctl.core.strings import format_count
from augctl.ops import OPERATIONS
from augctl.output import serialization
from augctl.output.schema import ManifestHeader
from augctl.pipeline.recipes import BUILT_IN_RECIPES, ONE_OF, load_recipe
from augctl.visualization.report.model import Subject
from augctl.visualization.report.step_text import OPERATION_TEXTS, format_value

# By the recipe or the operation that implements it: a paper's citation, and its reference.
PAPERS = {
    "kerfoot": (
        "Kerfoot et al., 2018",
        "Kerfoot E, Clough J, Oksuz I, Lee J, King AP, Schnabel JA. Left-ventricle quantification using"
        " residual U-Net. STACOM 2018. doi:10.1007/978-3-030-12029-0_40",
    ),
    "unet": (
        "Ronneberger et al., 2015",
        "Ronneberger O, Fischer P, Brox T. U-Net: convolutional networks for biomedical image segmentation."
        " MICCAI 2015. arXiv:1505.04597",
    ),
    "simard": (
        "Simard et al., 2003",
        "Simard PY, Steinkraus D, Platt JC. Best practices for convolutional neural networks applied to"
        " visual document analysis. ICDAR 2003.",
    ),
    "pca_colour": (
        "Krizhevsky et al., 2012",
        "Krizhevsky A, Sutskever I, Hinton GE. ImageNet classification with deep convolutional neural"
        " networks. NIPS 2012.",
    ),
    "carvemix": (
        "Zhang et al., 2021",
        "Zhang X, Liu C, Ou N, Zeng X, Xiong X, Yu Y, Liu Z, Ye C. CarveMix: a simple data augmentation"
        " method for brain lesion segmentation. MICCAI 2021. doi:10.1007/978-3-030-87193-2_19",
    ),
    "cutmix": (
        "Yun et al., 2019",
        "Yun S, Han D, Oh SJ, Chun S, Choe J, Yoo Y. CutMix: regularization strategy to train strong"
        " classifiers with localizable features. ICCV 2019. arXiv:1905.04899",
    ),
    "mixup": (
        "Zhang et al., 2018",
        "Zhang H, Cisse M, Dauphin YN, Lopez-Paz D. mixup: beyond empirical risk minimization. ICLR 2018."
        " arXiv:1710.09412",
    ),
}
MIX_TEXTS = {
    "carvemix": "a lesion of a donor case was pasted into a host case by CarveMix",
    "splice": "a smooth random half of a host case was replaced by that of a donor case",
    "cutmix": "a random box of a donor case was pasted into a host case by CutMix",
    "mixup": "a host case and a donor case were blended by mixup",
}
# Templates of the recipe keys that are not written as "key value".
SETTING_TEXTS = {
    "degrees": "{}°",
    "axes": "axes: {}",
    "hue": "hue {}°",
    "hu": "{} HU",
    "max": "up to {}",
    "grid": "{} nodes per axis",
    "gamma": "exponent {}",
    "std": "relative standard deviation {}",
    "keep": "fraction kept {}",
    "moves": "{} movements",
    "ghosts": "{} ghosts",
    "clusters": "{} intensity clusters",
    "split": "divided by each of two planes with probability {}",
    "classes": "each class remapped on its own with probability {}",
    "invert": "inverted with probability {}",
    "level": "weight of the random level {}",
    "per_axis": "sampled per axis",
    "fixed_border": "fixed border",
    "keep_labels": "keeping labels in the field of view",
    "labelled": "centred on a label with probability {}",
}
# Templates of the recipe keys that are true by default, for when they are false.
NEGATED_SETTING_TEXTS = {"whole": "by fractions of a voxel", "keep_background": "including the background"}
LABEL_INTERPOLATIONS = {"nearest": "nearest-neighbour interpolation", "smooth": "the class of largest weight"}


def write_methods(subject: Subject, used_operations: Collection[str]) -> tuple[str, list[str]]:
    """Return the paragraph and its references. `used_operations` occur in at least one sample."""
    header = subject.header
    assert header
    host_count = len({sample.source_ids[0] for sample in subject.samples})
    cases_text = format_count(subject.training_case_count, "case")
    if header.evidence:  # Otherwise each case was assumed to be a patient.
        cases_text += f" of {format_count(len(set(header.patients.values())), 'patient')}"
    hosts_text = "" if host_count == subject.training_case_count else f" from {host_count:,} of them"
    sentences = [
        f"The training data ({cases_text}) were augmented offline with augctl"
        f" {header.versions.get('augctl', '')} (seed {header.seed}), which generated"
        f" {format_count(len(subject.samples), 'sample')}{hosts_text}.",
        *_describe_mix(header, subject),
        *_describe_recipe(header, subject, used_operations),
        *_describe_steering(header),
        *(() if subject.errors else _describe_folds(header, subject)),  # Its claims are false for a leak.
    ]
    paragraph = " ".join(sentences)
    return paragraph, sorted(reference for citation, reference in PAPERS.values() if citation in paragraph)


def _cite_paper(name: str) -> str:
    return f" ({PAPERS[name][0]})" if name in PAPERS else ""


def _describe_mix(header: ManifestHeader, subject: Subject) -> Iterator[str]:
    if not ((request := header.options.mix) and (mix := header.mix)):
        return
    mix_count = sum(len(sample.source_ids) > 1 for sample in subject.samples)
    scope = "each sample" if mix_count == len(subject.samples) else f"{mix_count:,} of the samples"
    yield f"For {scope}, {MIX_TEXTS[request.method]}{_cite_paper(request.method)}."
    if request.method == "mixup":
        yield "The weight was drawn from Beta(0.2, 0.2)."
    if request.method == "carvemix" and mix.lesion_class_ids and not mix.instances:
        yield f"The lesion comprised {', '.join(map(subject.get_class_name, mix.lesion_class_ids))}."
    if mix.exact:
        yield "The method's equations were applied without alignment or intensity matching."
        return
    alignment = {"auto": "by translation", "centre": "by their centres", "register": "by affine registration"}
    matching = "were matched to the host's" if request.harmonize else "were not changed"
    yield f"The two cases were aligned {alignment[request.align]}, and the donor's intensities {matching}."
    if request.method == "carvemix" and any(sample.mix_score is not None for sample in subject.samples):
        replacing_count = sum(b'"replaces":' in bytes(sample.steps) for sample in subject.samples)
        yield (
            "Unlike in the original method, each lesion was fitted to its host in position and size and"
            " blended over a margin, and a mix whose features lay outside the range of the real lesions was"
            " sampled again."
        )
        uses = {
            "replaced one of the host's": replacing_count,
            "was added": mix_count - replacing_count,
        }
        texts = (f"{use} in {format_count(count, 'sample')}" for use, count in uses.items() if count)
        yield f"The lesion {', and '.join(texts)}."


def _describe_recipe(
    header: ManifestHeader, subject: Subject, used_operations: Collection[str]
) -> Iterator[str]:
    steps = [step for step in header.recipe["steps"] if step["p"]]
    if not steps:
        return
    name = _find_recipe_name(header.recipe)
    source = f" of augctl's \u201c{name}\u201d recipe{_cite_paper(name)}" if name else ""
    yield (
        f"{'Then the' if header.mix else 'The'} following steps{source} were applied, with random parameters:"
        f" {'; '.join(map(_describe_recipe_step, steps))}."
    )
    unused = [step["op"] for step in steps if step["op"] not in (*used_operations, ONE_OF)]
    if unused:
        yield f"No sample received {' or '.join(OPERATION_TEXTS[op][0] for op in dict.fromkeys(unused))}."
    if any(b'"gentle":' in bytes(sample.steps) for sample in subject.samples):
        yield "Changes of CT intensities by relative amounts were limited to a few HU."
    style = header.style
    if not set(used_operations).isdisjoint(("rotate", "scale", "shear", "elastic", "simard", "resample")):
        label_method = LABEL_INTERPOLATIONS.get(style.label_interpolation, style.label_interpolation)
        yield (
            "The spatial steps were composed, so that each image was resampled once, by"
            f" {style.interpolation} interpolation, and each label by {label_method}."
        )
    if style.swapped_classes:
        pairs = (" and ".join(map(subject.get_class_name, pair)) for pair in style.swapped_classes)
        yield f"In mirrored samples these classes were exchanged: {'; '.join(pairs)}."


def _find_recipe_name(recipe: Mapping[str, Any]) -> str:
    """Return the name of the built-in recipe that has the steps of `recipe`, or an empty string."""
    for name in BUILT_IN_RECIPES:
        steps = serialization.serialize_recipe(load_recipe(name))["steps"]
        if json.loads(json.dumps(steps)) == recipe["steps"]:
            return name
    return ""


def _describe_recipe_step(step: Mapping[str, Any]) -> str:
    probability = [] if step["p"] == 1 else [f"probability {format_value(step['p'])}"]
    if step["op"] == ONE_OF:
        choices = " or ".join(map(_describe_recipe_step, step["steps"]))
        return f"{''.join(f'with {text}, ' for text in probability)}one of {choices}"
    overridden_key = {"elastic": step.get("max") and "sigma", "simard": step.get("alpha") and "size"}.get(
        step["op"]
    )
    details = []
    for key in OPERATIONS[step["op"]].params:
        value = step.get(key)
        if key in NEGATED_SETTING_TEXTS:
            details += [NEGATED_SETTING_TEXTS[key]] if value is False else []
        elif value and key != overridden_key:
            is_range = key not in ("axes", "channels") and step["op"] not in ("crop", "resample")
            values = value if isinstance(value, list) else [value]
            text = (" to " if is_range and len(values) == 2 else "/").join(map(format_value, values))
            details.append(SETTING_TEXTS.get(key, f"{key} {{}}").format(text))
    details += [*probability, *PAPERS.get(step["op"], ())[:1]]
    return OPERATION_TEXTS[step["op"]][0] + (f" ({', '.join(details)})" if details else "")


def _describe_steering(header: ManifestHeader) -> Iterator[str]:
    if header.options.balance:
        yield (
            "Cases with rare classes were allocated more samples, up to"
            f" {MAX_BALANCE_FACTOR} times the even allocation."
        )
    if header.rejected:
        verb = "was" if len(header.rejected) == 1 else "were"
        yield f"After review, {format_count(len(header.rejected), 'sample')} {verb} rejected and replaced."


def _describe_folds(header: ManifestHeader, subject: Subject) -> Iterator[str]:
    if subject.splits:
        fold_count = len({frozenset(fold["val"]) for fold in subject.splits})
        scheme = f"In {fold_count}-fold cross-validation" if fold_count > 1 else "With one validation split"
        yield (
            f"{scheme}, only original cases were used for validation, and no sample that derives from a"
            " validation patient was used for training."
        )
    if header.held_out:
        yield f"No sample derives from the {format_count(len(header.held_out), 'held-out case')}."
    if header.held_back:
        yield (
            f"For sharing a patient or an image with a held-out case, {len(header.held_back):,} of the"
            " training cases were excluded."
        )
