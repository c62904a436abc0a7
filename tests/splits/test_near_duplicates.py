"""The search for near-duplicates. Each expected set follows from how its images were generated."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import load_array, make_random_case, write_case_arrays
from PIL import Image, ImageDraw
from scipy import ndimage

from augctl.analysis.thumbnail import compute_signature
from augctl.core import case
from augctl.splits.near_duplicates import find_near_duplicates


def make_scene(seed, shape=(120, 160)):
    """Return an image with texture at two scales and a brighter lesion."""
    rng = np.random.default_rng(seed)
    texture = sum(
        ndimage.gaussian_filter(rng.normal(size=shape), sigma) * sigma ** (len(shape) / 2)
        for sigma in (1.5, 5)
    )
    lesion = make_disc(shape, rng.uniform(0.25, 0.75, len(shape)), min(shape) / 8)
    return np.clip(100 + 16 * texture / texture.std() + 70 * lesion, 0, 255).astype(np.uint8)


def make_disc(shape, relative_centre, radius):
    return radius >= np.linalg.norm(np.indices(shape).T - np.multiply(shape, relative_centre), axis=-1).T


def resize_image(image, width, height):
    return np.asarray(Image.fromarray(image).resize((width, height)))


def compress_jpeg(image, quality=60):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def annotate_image(image):
    annotated = image.copy()
    annotated[20, 30:50] = annotated[14:26, 40] = 255
    return annotated


def add_overlay(image, patient_id):
    """Surround `image` with a scanner's text overlay, which is constant except for `patient_id`."""
    screen = Image.new("L", (320, 240))
    draw = ImageDraw.Draw(screen)
    for row in range(1, 15):
        draw.text((2, 16 * row), " ".join(f"G{row * column**3 % 97}" for column in range(2, 16)), 230)
    draw.text((2, 2), f"GENERAL HOSPITAL {patient_id * 7919}", 255)
    screen.paste(Image.fromarray(image).resize((200, 150)), (60, 45))
    return np.asarray(screen)


def compute_array_signature(array):
    is_colour = array.ndim == 3 and array.shape[-1] == 3
    voxels = array if is_colour else array[..., None]
    return compute_signature(case.Image(np.ascontiguousarray(voxels if voxels.ndim == 4 else voxels[None])))


def find_duplicate_sets(arrays, distinct_pairs=()):
    signatures = {name: compute_array_signature(array) for name, array in arrays.items()}
    return [list(names) for names in find_near_duplicates(signatures, lambda *names: names in distinct_pairs)]


def inspect_duplicate_sets(run_cli, *arguments):
    return json.loads(run_cli("inspect", *arguments, "--json").out)["twins"]


def write_png_case(name, image):
    write_case_arrays(image, make_disc(image.shape, (0.5, 0.5), 5).astype(np.uint8), ".png", name)


IMAGE_TRANSFORMS = {
    "identical": lambda image: image,
    "mirrored": np.fliplr,
    "rotated": np.rot90,
    "rotated by 4 degrees": lambda image: ndimage.rotate(image, 4, reshape=False, order=1),
    "enlarged": lambda image: resize_image(image, 300, 200),
    "reduced": lambda image: resize_image(image, 48, 48),
    "compressed": compress_jpeg,
    "annotated": annotate_image,
    "darker and in colour": lambda image: (image[..., None] * [0.8, 0.6, 0.4]).astype(np.uint8),
    "gamma": lambda image: (image / 255) ** 0.6,
    "inverted": lambda image: 255 - image,
    "padded": lambda image: np.pad(image, ((70, 10), (5, 120))),
    "shifted": lambda image: ndimage.shift(image, (17, -23), order=0),
    "cropped to half the width": lambda image: image[:, 50:130],
    "cropped, mirrored and resized back": lambda image: resize_image(image[100:10:-1, 30:140], 160, 120),
}
VOLUME_TRANSFORMS = {
    "reoriented and rescaled": lambda volume: volume.transpose(2, 0, 1)[::-1] * np.float32(3.7) - 50,
    "resampled": lambda volume: ndimage.zoom(volume, (1.4, 0.8, 1), order=1),
    "cropped": lambda volume: volume[6:, :-9, 3:-3],
    "padded": lambda volume: np.pad(volume, ((20, 3), (0, 9), (8, 8))),
    "padded with NaN": lambda volume: np.pad(volume.astype(np.float32), 4, constant_values=np.nan),
}


@pytest.mark.parametrize("case_count", [2, 20])
@pytest.mark.parametrize("transform", IMAGE_TRANSFORMS)
def test_a_transformed_image_is_detected(transform, case_count):
    images = {f"c{seed}": make_scene(seed) for seed in range(case_count - 1)}
    assert find_duplicate_sets(images | {"copy": IMAGE_TRANSFORMS[transform](images["c0"])}) == [
        ["c0", "copy"]
    ]


@pytest.mark.parametrize("case_count", [2, 5])
@pytest.mark.parametrize("transform", VOLUME_TRANSFORMS)
def test_a_transformed_volume_is_detected(transform, case_count):
    volumes = {f"c{seed}": make_scene(seed, (40, 48, 32)) for seed in range(case_count - 1)}
    assert find_duplicate_sets(volumes | {"copy": VOLUME_TRANSFORMS[transform](volumes["c0"])}) == [
        ["c0", "copy"]
    ]


@pytest.mark.parametrize("offset", [(60, 0), (0, 80), (35, 47)])
def test_views_that_overlap_by_half_are_detected(offset):
    scene, (top, left) = make_scene(0, (180, 240)), offset
    assert find_duplicate_sets({"a": scene[:120, :160], "b": scene[top : top + 120, left : left + 160]}) == [
        ["a", "b"]
    ]


def test_five_compressed_copies_are_one_set(run_cli):
    for seed, name in enumerate("afghij"):
        write_png_case(name, make_scene(seed))
    for quality, name in zip((95, 90, 85, 80), "bcde", strict=True):
        write_png_case(name, compress_jpeg(make_scene(0), quality))
    assert inspect_duplicate_sets(run_cli, "data") == [list("abcde")]


def test_the_frames_of_each_video_are_one_set(run_cli):
    for video in range(6):
        scene = make_scene(video, (180, 240))
        for frame in range(8):
            write_png_case(str(8 * video + frame + 1), scene[6 * frame :, 9 * frame :][:120, :160])
    sets = sorted(sorted(map(int, names)) for names in inspect_duplicate_sets(run_cli, "data"))
    assert sets == [list(range(first, first + 8)) for first in range(1, 49, 8)]


def test_two_clusters_of_many_copies_are_one_set():
    """Every case has more close copies than the index proposes pairs, and copies are most of the dataset."""
    scene = make_scene(0)
    views = [compress_jpeg(view, quality) for view in (scene, scene[20:, 30:]) for quality in range(65, 95)]
    copies = {f"copy{index:02}": view for index, view in enumerate(views)}
    assert find_duplicate_sets(copies | {f"c{seed}": make_scene(seed) for seed in range(1, 5)}) == [
        list(copies)
    ]


def test_a_shared_overlay_neither_links_images_nor_masks_a_shifted_copy():
    images = {f"c{seed}": add_overlay(make_scene(seed)[:100, :130], seed) for seed in range(8)}
    assert find_duplicate_sets(images | {"moved": add_overlay(make_scene(0)[12:112, 20:150], 0)}) == [
        ["c0", "moved"]
    ]


@pytest.mark.parametrize("noise", [0, 1, 3, 12])
@pytest.mark.parametrize("shape", [(120, 160), (24, 44, 40)])
def test_a_shared_outline_does_not_link_images(shape, noise):
    rng, centre = np.random.default_rng(0), np.full(len(shape), 0.5)
    body = make_disc(shape, centre, min(shape) * 0.45)
    arrays = {
        f"c{index}": body
        * (90 + 80 * make_disc(shape, centre + index / 50, min(shape) / 6) + rng.normal(0, noise, shape))
        for index in range(5)
    }
    assert find_duplicate_sets(arrays) == []


@pytest.mark.parametrize("shape", [(14, 12), (14, 12, 10), (2, 30), (2, 20, 20)])
def test_among_tiny_noise_images_only_a_copy_is_detected(shape):
    arrays = {f"c{seed}": make_random_case(seed, shape)[0] for seed in range(60)}
    assert find_duplicate_sets(arrays | {"copy": np.rot90(arrays["c7"])}) == [["c7", "copy"]]


@pytest.mark.parametrize("lesion_shift", [4, None])
def test_shared_white_noise_does_not_link_images(lesion_shift):
    noise, (y, x) = np.random.default_rng(0).normal(90, 12, (120, 160)), np.ogrid[:120, :160]
    lesions = [shift is not None and np.hypot(y - 50, x - 60 - shift) < 18 for shift in (0, lesion_shift)]
    assert not find_duplicate_sets(
        {name: noise + 80 * lesion for name, lesion in zip("ab", lesions, strict=True)}
    )


def test_a_compressed_copy_of_a_smooth_tile_is_detected(real_data):
    paths = sorted((real_data / "sites/drive/images").iterdir())[:20]
    tiles = {path.stem: np.asarray(Image.open(path)) for path in paths}
    copies = {f"{name}_copy": compress_jpeg(tiles[name], 75) for name in list(tiles)[:5]}
    assert list(map(tuple, find_duplicate_sets(tiles | copies))) == [(name[:-5], name) for name in copies]


def test_constant_images_and_lines_have_no_signature():
    arrays = [np.full((9, 9), 7), np.full((9, 9), np.nan), np.arange(9)[None], np.zeros((1, 1))]
    assert set(map(compute_array_signature, arrays)) == {b""}
    assert find_near_duplicates({"a": b"", "b": b""}) == find_near_duplicates({}) == ()


def test_identical_images_without_texture_are_detected_beside_volumes():
    box = np.pad(np.ones((8, 8)), 5)
    arrays = {"a": box, "b": box, "shifted": np.roll(box, 2, 0), "volume": make_scene(0, (20, 20, 20))}
    assert find_duplicate_sets(arrays) == [["a", "b"]]


@pytest.mark.parametrize("transform", ["identical", "compressed"])
def test_a_distinct_pair_is_not_linked_directly(transform):
    scene = make_scene(0)
    images = {"a": scene, "b": IMAGE_TRANSFORMS[transform](scene), "c": IMAGE_TRANSFORMS[transform](scene)}
    assert find_duplicate_sets(images, [("a", "b")]) == [["a", "b", "c"]]
    assert find_duplicate_sets(images, [("a", "b"), ("a", "c")]) == [["b", "c"]]
    assert find_duplicate_sets(images, [("a", "b"), ("a", "c"), ("b", "c")]) == []


def test_the_search_does_not_import_numba_scipy_or_opencv():
    script = """
import sys, numpy as np
from augctl.analysis.thumbnail import compute_signature
from augctl.core.case import Image
from augctl.splits.near_duplicates import find_near_duplicates
noise = np.random.default_rng(0).random((1, 40, 40, 1))
assert find_near_duplicates({
    "a": compute_signature(Image(noise)), "b": compute_signature(Image(noise[:, 4:]))
})
assert not {"numba", "scipy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ultrasound", [["benign (42)", "malignant (51)"], ["normal (13)", "normal (5)"]]),
        (
            "sites/busi",
            [["benign10", "benign327"], ["benign85", "malignant52"], ["malignant111", "malignant15"]],
        ),
        *((name, []) for name in ("hippocampus", "heads", "brain", "em", "retina", "nuclei")),
        *((f"study/{name}", []) for name in ("glioma", "breast", "polyps", "cine")),
        *((f"sites/{name}", []) for name in ("drive", "chase", "lge", "ssfp")),
    ],
)
def test_real_datasets_have_the_expected_near_duplicates(run_cli, real_data, name, expected):
    assert inspect_duplicate_sets(run_cli, real_data / name, "--skip-unpaired") == expected


def test_real_video_frames_are_linked_within_their_sequences(run_cli, real_data):
    """The sequences are model-judged, from a contact sheet."""
    ranges = [
        ("colon", 3, 9),
        ("colon", 10, 16),
        ("cvc", 1, 16),
        ("etis", 1, 6),
        ("etis", 7, 12),
        ("etis", 13, 18),
        ("etis", 19, 22),
    ]
    sequences = [{f"{prefix}{index}" for index in range(first, last + 1)} for prefix, first, last in ranges]
    sets = [set(names) for names in inspect_duplicate_sets(run_cli, real_data / "sites/clinics")]
    assert all(any(names <= sequence for sequence in sequences) for names in sets)
    for expected in (
        {"etis2", "etis4", "etis6"},
        {"etis8", "etis10"},
        {"etis20", "etis22"},
        {"cvc2", "cvc3"},
    ):
        assert any(expected <= names for names in sets)


def test_real_registered_brains_are_distinct_and_a_crop_of_one_is_detected(real_data):
    paths = [
        *sorted(real_data.glob("sclerosis/*/FLAIR*")),
        *sorted(real_data.glob("brain/imagesTr/*_0000.nii.gz")),
    ]
    volumes = {f"c{index}": load_array(path) for index, path in enumerate(paths)}
    for step in (1, 3, 6):
        assert (
            find_duplicate_sets({name: volume[::step, ::step, ::step] for name, volume in volumes.items()})
            == []
        )
    for index in (50, 80, 110):
        assert find_duplicate_sets({name: volume[..., index] for name, volume in volumes.items()}) == []
    assert find_duplicate_sets(volumes | {"copy": volumes["c0"][::-1, 50:, :130]}) == [["c0", "copy"]]


def test_a_real_volume_that_was_resampled_is_detected(real_data):
    first, second = (load_array(path) for path in sorted((real_data / "hippocampus/imagesTr").iterdir())[:2])
    assert find_duplicate_sets({"a": first, "b": second, "c": ndimage.zoom(first[::-1], 1.4, order=1)}) == [
        ["a", "c"]
    ]
