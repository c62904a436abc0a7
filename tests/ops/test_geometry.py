"""The spatial operations, run through the CLI and compared with NumPy and SciPy."""

import nibabel
import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_manifest,
    read_samples,
    write_case_arrays,
    write_recipe,
    write_text_file,
)
from phantoms import evaluate_spline_field
from scipy import ndimage
from scipy.spatial.transform import Rotation

AXES = "xyz"


def shift_array(array, offsets, fill):
    result = np.full_like(array, fill)
    destination = tuple(slice(max(offset, 0), min(offset, 0) or None) for offset in offsets)
    result[destination] = array[tuple(slice(max(-offset, 0), min(-offset, 0) or None) for offset in offsets)]
    return result


def apply_steps_with_numpy(array, steps, fill):
    for step in steps:
        axes = [AXES.index(axis) for axis in step.get("axes", ())]
        if step["op"] == "flip":
            array = np.flip(array, axes)
        elif step["op"] == "transpose":
            array = np.swapaxes(array, *axes)
        elif step["op"] == "rot90":
            array = np.rot90(array, step["turns"], axes)
        else:
            array = shift_array(array, step["voxels"][: array.ndim], fill)
    return array


def make_padded_noise(shape, background=-3.5):
    image, label = np.full(shape, background, np.float32), np.zeros(shape, np.uint8)
    interior = tuple(slice(1, -2) for _ in shape)
    image[interior] = np.random.default_rng(0).uniform(1, 99, image[interior].shape)
    label[interior] = image[interior] > 60
    return image, label


def render_source_coordinates(run_cli, shape, *steps, spacing=(1, 1, 1), copies=1):
    """Return each sample's steps and source coordinates, by transforming channels of voxel indices."""
    write_case_arrays(np.stack(np.indices(shape, np.float32), axis=-1), spacing=spacing)
    run_cli("expand", "data", "out", "-n", copies, "-r", write_recipe(*steps, border="edge"))
    return [(record["steps"], np.moveaxis(image, -1, 0)) for record, image, _ in read_samples()]


@pytest.mark.parametrize(("shape", "spacing"), [((31, 46, 33), (1, 1.2, 1.4)), ((47, 32, 16), (0.7, 0.9, 5))])
def test_rigid_recipe_matches_numpy_on_a_volume(run_cli, shape, spacing):
    image, label = make_padded_noise(shape)
    run_cli("expand", write_case_arrays(image, label, spacing=spacing), "out", "-r", "rigid", "-n", 40)
    assert {step["op"] for record, *_ in read_samples() for step in record["steps"]} == {
        "flip",
        "transpose",
        "rot90",
        "shift",
    }
    for record, new_image, new_label in read_samples():
        assert np.array_equal(new_image, apply_steps_with_numpy(image, record["steps"], -3.5))
        assert np.array_equal(new_label, apply_steps_with_numpy(label, record["steps"], 0))
        assert new_label.sum() == label.sum()
        written = nibabel.load(f"out/images/{record['id']}.nii.gz")
        zooms = [spacing[shape.index(size)] for size in new_image.shape]
        np.testing.assert_allclose(written.header.get_zooms(), zooms, rtol=1e-6)
        np.testing.assert_allclose(written.affine, np.diag([*zooms, 1]), rtol=1e-6)


def test_rigid_recipe_matches_numpy_on_a_2d_image(run_cli):
    image, label = (array.astype(np.uint8) for array in make_padded_noise((33, 48), background=0))
    run_cli("expand", write_case_arrays(image, label, ".png"), "out", "-r", "rigid", "-n", 30)
    for record, new_image, new_label in read_samples():
        assert np.array_equal(new_image.T, apply_steps_with_numpy(image.T, record["steps"], 0))
        assert np.array_equal(new_label.T, apply_steps_with_numpy(label.T, record["steps"], 0))


def test_anatomical_axes_follow_the_header(run_cli):
    image, label = make_random_case()
    sagittal = np.array([[0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    run_cli(
        "expand",
        write_case_arrays(image, label, affine=sagittal),
        "out",
        "-n",
        1,
        "-r",
        write_recipe({"op": "flip", "axes": "LR"}),
    )
    assert np.array_equal(read_samples()[0][1], image[:, :, ::-1])


@pytest.mark.parametrize("op", ["rotate", "scale", "shear", "shift"])
def test_affine_steps_transform_in_mm_about_the_centre(run_cli, op):
    shape, spacing = (20, 24, 16), np.array([1, 1.5, 2])
    settings = {"scale": {"per_axis": True}, "shift": {"whole": False}}.get(op, {})
    [([step], actual)] = render_source_coordinates(run_cli, shape, {"op": op, **settings}, spacing=spacing)
    forward, shift = np.eye(3), np.array(step.get("voxels", [0, 0, 0]))
    if op == "rotate":
        forward = Rotation.from_euler("xyz", step["degrees"], degrees=True).as_matrix()
    elif op == "scale":
        forward = np.diag(step["factor"])
    elif op == "shear":
        forward[np.triu_indices(3, 1)] = np.tan(
            np.radians([step["degrees"][key] for key in ("xy", "xz", "yz")])
        )
    centre = (np.array(shape) - 1) / 2
    positions_mm = (np.moveaxis(np.indices(shape), 0, -1) - shift - centre) * spacing
    expected = np.clip(positions_mm @ np.linalg.inv(forward).T / spacing + centre, 0, np.array(shape) - 1)
    assert np.abs(expected - np.moveaxis(np.indices(shape), 0, -1)).max() > 0.1
    np.testing.assert_allclose(np.moveaxis(actual, 0, -1), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "spacing", "axis"), [((30, 30, 12), (1, 1, 8), 2), ((5, 30, 30), (1, 1, 1), 0)]
)
def test_thick_slices_are_not_interpolated_along_their_normal(run_cli, shape, spacing, axis):
    steps = [{"op": op} for op in ("rotate", "scale", "shear", "elastic", "simard")]
    for _, actual in render_source_coordinates(run_cli, shape, *steps, spacing=spacing, copies=3):
        np.testing.assert_allclose(actual[axis], np.indices(shape)[axis], atol=1e-4)


def test_elastic_field_interpolates_its_nodes(run_cli):
    shape = (41, 31, 21)
    for [step], actual in render_source_coordinates(
        run_cli, shape, {"op": "elastic", "grid": 3, "sigma": "1px"}, copies=3
    ):
        nodes = np.transpose(step["nodes"], (0, 3, 2, 1))
        expected = np.clip(
            np.indices(shape)[:, ::20, ::15, ::10] + nodes, 0, np.reshape(shape, (3, 1, 1, 1)) - 1
        )
        np.testing.assert_allclose(actual[:, ::20, ::15, ::10], expected, atol=1e-3)


def sample_elastic_nodes(run_cli, size, recipe_name, copies):
    """Return the elastic steps of a run on a square image, and their node displacements."""
    run_cli(
        "expand",
        write_case_arrays(*make_random_case(0, (size, size)), ".png"),
        "out",
        "-r",
        recipe_name,
        "-n",
        copies,
        "--no-originals",
    )
    steps = [step for record in read_manifest()[1] for step in record["steps"] if step["op"] == "elastic"]
    return steps, np.array([np.array(step["nodes"]) * step.get("shrunk", 1) for step in steps])


def test_unet_displacements_have_zero_mean_and_the_specified_std(run_cli):
    _, nodes = sample_elastic_nodes(run_cli, 300, "unet", 200)
    assert nodes.shape == (200, 3, 1, 3, 3)
    assert np.abs(nodes[:, :2].mean(axis=(0, 2, 3, 4))).max() < 0.75  # 3 standard errors
    assert nodes[:, :2].std() == pytest.approx(10, rel=0.04)


def test_kerfoot_border_nodes_are_fixed(run_cli):
    nodes = sample_elastic_nodes(run_cli, 128, "kerfoot", 50)[1][:, :2, 0]
    assert 4.8 < np.abs(nodes[..., 1:3, 1:3]).max() <= 5
    assert not nodes[..., ::3, :].any() and not nodes[..., ::3].any()


@pytest.mark.parametrize("size", [24, 100])
def test_warp_jacobian_is_positive(run_cli, size):
    steps, fields = sample_elastic_nodes(run_cli, size, "unet", 150)
    assert any("shrunk" in step for step in steps) == (size == 24)
    points = np.indices((1, size, size)).reshape(3, -1)
    for nodes in fields:
        x, y = (points[:0:-1] + evaluate_spline_field(nodes, (1, size, size), points)[:2]).reshape(
            2, size, size
        )
        (xy, xx), (yy, yx) = np.gradient(x), np.gradient(y)
        assert (xx * yy - xy * yx).min() > 0


def test_simard_is_smoothed_uniform_noise_times_alpha(run_cli):
    shape = (200, 200, 1)
    results = render_source_coordinates(
        run_cli, shape, {"op": "simard", "sigma": "6px", "alpha": 34}, copies=6
    )
    actual = np.array([(image - np.indices(shape))[:2, 10:-10, 10:-10, 0] for _, image in results])
    noise = np.random.default_rng(0).uniform(-1, 1, (6, 2, 180, 180))
    expected = 34 * ndimage.gaussian_filter(noise, (0, 0, 6, 6), mode="wrap")
    assert actual.std() == pytest.approx(expected.std(), rel=0.08)
    assert np.diff(actual).std() == pytest.approx(np.diff(expected).std(), rel=0.08)
    assert abs(actual.mean()) < 0.1


@pytest.mark.parametrize(
    "step", [{"op": "crop", "size": [8, 30, 6]}, {"op": "resample", "spacing": ["2mm", "0.7mm", "3mm"]}]
)
def test_crop_and_resample_preserve_world_coordinates(run_cli, step):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xz", [20, 35], degrees=True).as_matrix() * (1, 1.5, -2)
    affine[:3, 3] = (5, -9, 3)
    source = nibabel.Nifti1Image(np.stack(np.indices((20, 24, 16), np.float32), axis=-1), affine)
    source.set_qform(affine, 1)
    write_case_arrays(np.zeros((20, 24, 16), np.float32), affine=affine)
    source.to_filename("data/images/a.nii.gz")
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(step, border="edge"))
    written = nibabel.load("out/images/a_aug001.nii.gz")
    assert written.shape[:3] == ((8, 30, 6) if step["op"] == "crop" else (10, 51, 11))
    for output_affine in (
        written.get_sform(),
        written.get_qform(),
        nibabel.load("out/labels/a_aug001.nii.gz").affine,
    ):
        expected = nibabel.affines.apply_affine(
            np.linalg.inv(affine) @ output_affine, np.stack(np.indices(written.shape[:3]), -1)
        )
        np.testing.assert_allclose(written.get_fdata(), expected.clip(0, (19, 23, 15)), atol=1e-3)


def test_labelled_crop_contains_the_label(run_cli):
    image, label = make_random_case(0, (60, 60, 40))
    steps = [{"op": "rotate"}, {"op": "elastic"}, {"op": "crop", "size": 8, "labelled": True}]
    run_cli("expand", write_case_arrays(image, label), "out", "-n", 20, "-r", write_recipe(*steps))
    assert all(new_label.shape == (8, 8, 8) and new_label.any() for _, _, new_label in read_samples())


@pytest.mark.parametrize(("border", "mode"), [("mirror", "reflect"), ("edge", "edge"), (-9, None)])
def test_border_modes_match_numpy_padding(run_cli, border, mode):
    image, label = make_random_case()
    label[0] = 2
    steps = write_recipe({"op": "shift", "max": "4px"}, border=border, label_fill=5)
    run_cli("expand", write_case_arrays(image, label), "out", "-r", steps)
    for record, *outputs in read_samples():
        window = tuple(
            slice(4 - offset, 4 - offset + size)
            for offset, size in zip(record["steps"][0]["voxels"], image.shape, strict=True)
        )
        for actual, source, fill in zip(outputs, (image, label), (-9, 5), strict=True):
            assert np.array_equal(
                actual, (np.pad(source, 4, mode) if mode else np.pad(source, 4, constant_values=fill))[window]
            )


def test_image_and_label_share_one_transform(run_cli):
    label = np.kron(np.random.default_rng(0).integers(0, 2, (8, 8), np.uint8), np.ones((8, 8), np.uint8))
    steps = write_recipe({"op": "rotate"}, {"op": "scale"}, {"op": "elastic"}, labels="smooth")
    run_cli("expand", write_case_arrays(label * 255, label * 9, ".png"), "out", "-r", steps)
    for _, image, new_label in read_samples():
        assert np.array_equal(image > 127, new_label == 9) and set(np.unique(new_label)) == {0, 9}


def test_lateral_classes_require_swap_labels_and_are_swapped_when_mirrored(run_cli):
    image, label = make_random_case()
    label[:2], label[-3:] = 2, 3
    names = {
        "background": 0,
        "liver": 1,
        "kidney_left": 2,
        "Right Kidney": 3,
        "left ventricle": 4,
        "right ventricle": 5,
    }
    write_text_file(write_case_arrays(image, label) / "dataset.json", {"labels": names})
    assert "--swap-labels 2:3\n" in run_cli("expand", "data", "out", "-r", "rigid", status=2).err
    run_cli("expand", "data", "unmirrored", "-n", 1)
    run_cli(
        "expand",
        "data",
        "out",
        "-r",
        write_recipe({"op": "flip", "p": 0.5}, {"op": "transpose", "p": 0.5}),
        "-n",
        15,
        "--swap-labels",
        "2:3",
    )
    for record, _, new_label in read_samples():
        is_mirrored = sum(len(step["axes"]) if step["op"] == "flip" else 1 for step in record["steps"]) % 2
        assert np.array_equal(
            new_label,
            apply_steps_with_numpy(
                np.array([0, 1, 3, 2])[label] if is_mirrored else label, record["steps"], 0
            ),
        )


def test_samples_are_distinct_and_exceeding_their_count_fails(run_cli):
    data = write_case_arrays(*make_random_case(0, (14, 14)), ".png")
    steps = [{"op": op, "p": 0.5} for op in ("flip", "rot90", "transpose")]
    run_cli("expand", data, "out", "-r", write_recipe(*steps), "-n", 7)
    assert len({load_array(path).tobytes() for path in data.with_name("out").glob("images/*")}) == 8
    assert (
        "only 7 distinct samples"
        in run_cli("expand", data, "more", "-r", write_recipe(*steps), "-n", 8, status=1).err
    )
