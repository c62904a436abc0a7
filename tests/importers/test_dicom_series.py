"""Sort, decode and rescale DICOM images."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK
from exports import (
    find_file,
    join_notices,
    load_lps_affine,
    load_voxels,
    make_affine,
    make_frame_groups,
    make_voxels,
    read_table,
    run_convert,
    save_instance,
    write_patient,
    write_series,
)
from pydicom import encaps, uid
from remedies import get_stop, to_arguments

import augctl

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


def load_cases():
    return [load_voxels(find_file("data/images", row["case"])) for row in read_table()]


@pytest.mark.parametrize("degrees", [(0, 0, 0), (180, 0, 0), (90, 0, 90), (20, -35, 110), (0.03, 0.02, 0.01)])
def test_slices_are_ordered_by_position(degrees):
    voxels, affine = make_voxels(), make_affine(degrees=degrees)
    jitter = np.random.default_rng(0).choice([-0.008, 0.008], 6)  # 0.02 mm
    write_series("src/ct", voxels, affine, list(np.arange(6) + jitter))
    shutil.copy("src/ct/3", "src/ct/3 - Copy")
    run_convert()
    np.testing.assert_array_equal(*load_cases(), voxels)
    np.testing.assert_allclose(load_lps_affine("data/images/ct.nii.gz"), affine, atol=0.021)
    image = SimpleITK.ReadImage("data/images/ct.nii.gz")
    np.testing.assert_allclose(
        image.TransformIndexToPhysicalPoint((25, 29, 5)), (affine @ (25, 29, 5, 1))[:3], atol=0.03
    )


@pytest.mark.parametrize(
    ("stored_dtype", "slopes", "intercept", "dtype"),
    [
        (np.uint16, [1] * 6, -1024, np.int16),
        (np.int16, [1] * 6, 32000, np.uint16),
        (np.uint16, [1, 2, 3, 40, 50, 60], -5, np.int32),
        (np.uint8, [1] * 6, -100, np.int16),
        (np.int16, [1e-4, 0.3, 7.5, 1, 2, -0.01], 0, np.float32),
        (np.int16, [1e-4] * 6, 50000, np.float64),
    ],
)
def test_rescale_is_per_slice_and_loses_nothing(stored_dtype, slopes, intercept, dtype):
    stored = make_voxels().astype(stored_dtype)
    write_series(
        "src/pet", stored, modality="PT", RescaleIntercept=intercept, per_slice={"RescaleSlope": slopes}
    )
    run_convert()
    [voxels] = load_cases()
    assert voxels.dtype == dtype
    np.testing.assert_allclose(
        (voxels.astype(float) - intercept) / np.reshape(slopes, (6, 1, 1)), stored, atol=1e-3
    )


@pytest.mark.parametrize(("dtype", "bits", "total"), [(np.uint16, 12, 4095), (np.int16, 16, -1)])
def test_monochrome1_is_inverted_once(dtype, bits, total):
    pixels = make_voxels()[0].astype(dtype)
    attributes = {"PresentationLUTShape": "INVERSE", "ImagerPixelSpacing": [0.2, 0.1]}
    for name in "ab":
        save_instance(f"src/{name}.dcm", "DX", pixels, "MONOCHROME1", bits, **attributes)
    run_convert()
    assert [row["case"] for row in read_table()] == ["a", "b"]
    np.testing.assert_array_equal(load_cases()[0][0], total - pixels)
    assert SimpleITK.ReadImage("data/images/a.nii.gz").GetSpacing()[:2] == pytest.approx((0.1, 0.2))


def test_ultrasound_cine_gives_a_colour_image_for_each_frame():
    frames = np.random.default_rng(0).integers(0, 255, (3, 20, 24, 3), np.uint8)
    save_instance("src/loop.dcm", "US", frames, "RGB", FrameIncrementPointer=0x00181063, FrameTime=30)
    conversion = run_convert()
    np.testing.assert_array_equal(load_cases(), frames)
    assert {row["patient"] for row in read_table()} == {"1"} and "may show a name" in join_notices(conversion)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "MR_small_bigendian",
            "MR_small_implicit",
            "MR_small_RLE",
            "MR_small_jp2klossless",
            "MR_small_padded",
        ),
        *(
            "MR_small_jpeg_ls_lossless",
            "JPEGLSNearLossless_16",
            "JPEG2000",
            "JPGExtended",
            "693_J2KI",
            "image_dfl",
        ),
        *("SC_rgb_rle", "SC_rgb_rle_2frame", "SC_rgb_jpeg_gdcm", "SC_rgb_gdcm_KY", "SC_rgb_jls_lossy_line"),
        *("SC_rgb_dcmtk_+eb+cr", "SC_rgb_dcmtk_+eb+cy+s2", "SC_jpeg_no_color_transform", "SC_rgb_small_odd"),
        *("SC_rgb_jpeg_dcmtk", "examples_jpeg2k", "examples_rgb_color", "examples_palette"),
    ],
)
def test_transfer_syntaxes_agree_with_gdcm(name):
    Path("src").mkdir()
    shutil.copy(PYDICOM_FILES / f"{name}.dcm", "src/image.dcm")
    run_convert()
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage("src/image.dcm")).squeeze().astype(int)
    actual = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(find_file("data/images"))).squeeze()
    # Lossy decoders differ in rounding and in how they upsample colour.
    assert np.abs(actual - expected).mean() <= (2 if "rgb" in name else 0.2)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.HTJ2KLossless, imagecodecs.htj2k_encode),
        ("1.2.840.10008.1.2.4.110", lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True)),
        (
            uid.JPEGLosslessSV1,
            lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
        ),
    ],
)
def test_signed_values_in_an_unsigned_stream(syntax, encode):
    pixels = make_voxels()[0] - 1000
    dataset = save_instance("src/a.dcm", "DX", pixels, bits=12)
    dataset.PixelData = encaps.encapsulate([bytes(encode(pixels.view(np.uint16) & 0xFFF))])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as("src/a.dcm", implicit_vr=False, little_endian=True, force_encoding=True)
    run_convert()
    np.testing.assert_array_equal(load_cases()[0][0], pixels)


def test_file_without_a_preamble():
    pixels = make_voxels()[0]
    dataset = save_instance("src/IM1", "DX", pixels)
    del dataset.file_meta
    dataset.preamble = None
    dataset.save_as("src/IM1", implicit_vr=True, little_endian=True)
    run_convert()
    np.testing.assert_array_equal(load_cases()[0][0], pixels)


def test_enhanced_frames_are_sorted_into_phases():
    voxels, affine = make_voxels(shape=(2, 4, 30, 26)), make_affine(degrees=(10, 20, 30))
    order = [divmod(index, 4) for index in np.random.default_rng(0).permutation(8).tolist()]
    groups = [
        make_frame_groups(
            affine,
            z,
            FrameContentSequence={"TemporalPositionIndex": t + 1},
            PixelValueTransformationSequence={"RescaleSlope": z + 1, "RescaleIntercept": 0},
        )
        for t, z in order
    ]
    pixels = np.array([voxels[index] for index in order])
    save_instance("src/a.dcm", "MR", pixels, PerFrameFunctionalGroupsSequence=groups)
    run_convert()
    np.testing.assert_array_equal(load_cases(), voxels * np.arange(1, 5)[:, None, None])
    np.testing.assert_allclose(load_lps_affine("data/images/a_phase2.nii.gz"), affine, atol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "second_indices"),
    [
        ([{"TemporalPositionIdentifier": 1}, {"TemporalPositionIdentifier": 2}], range(6)),
        ([{"SequenceName": "*ep_b50t"}, {"SequenceName": "*ep_b1000t"}], range(6)),
        ([{"EchoTime": 2.3}, {"EchoTime": 4.6}], range(6)),
        ([{"per_slice": {"TriggerTime": range(6)}}, {"per_slice": {"TriggerTime": range(3, 9)}}], range(6)),
        (
            [{"per_slice": {"InstanceNumber": range(6)}}, {"per_slice": {"InstanceNumber": range(6, 12)}}],
            range(6),
        ),
        ([{"AcquisitionNumber": 1}, {"AcquisitionNumber": 2}], range(2, 8)),
        ([{"AcquisitionNumber": 1}, {"AcquisitionNumber": 2}], np.arange(6) + 0.3),
    ],
)
def test_phases_under_one_series_uid_are_separated(attributes, second_indices):
    first, second = make_voxels(0), make_voxels(1)
    write_series("src/mr", first, prefix="b", **attributes[0])
    write_series("src/mr", second, indices=list(second_indices), prefix="a", **attributes[1])
    run_convert()
    np.testing.assert_array_equal(load_cases(), [first, second])
    assert [(row["case"], row["patient"]) for row in read_table()] == [("mr_phase1", "1"), ("mr_phase2", "1")]


@pytest.mark.parametrize("thickness", [None, 2.5, 5])
def test_missing_slice_is_an_error_that_names_the_gap(run_cli, thickness):
    write_patient("src/a", "PID-1001")
    for patient in ("b", "unlabelled"):
        write_patient(
            f"src/{patient}",
            patient,
            SliceThickness=thickness,
            per_slice={"AcquisitionNumber": [1, 1, 1, 2, 2, 2]},
        )
        [path] = (
            p
            for p in Path(f"src/{patient}/ct").iterdir()
            if pydicom.dcmread(p).ImagePositionPatient[2] == 37.5
        )
        path.unlink()
    Path("src/unlabelled/rs.dcm").unlink()
    error = get_stop(augctl.convert, "src")
    [cause] = error.causes
    assert all(text in cause for text in ("src/b/ct", "gap of 5 mm", "2.5 mm is", "at 35 mm", "at 40 mm"))
    assert not Path("stopped").exists()
    run_cli("convert", "src", "data", *to_arguments(error.remedies[0]))
    assert [row["case"] for row in read_table()] == ["a_ct"]


def test_phase_that_lacks_a_slice_is_an_error():
    write_series("src/mr", prefix="a")
    write_series("src/mr", make_voxels()[:5], indices=[0, 1, 2, 4, 5], prefix="b")
    assert "but 1 at 37.5 mm" in str(get_stop(augctl.convert, "src"))


@pytest.mark.parametrize(
    ("shear", "indices"), [(0.7, range(6)), (0, [0, 1, 2, 4, 6, 8]), (-0.4, [0, 1, 2, 3.5, 5.5, 7.5])]
)
def test_tilted_or_uneven_series_is_resampled(shear, indices):
    def compute_ramp(affine, z, shape):
        row, column = np.mgrid[: shape[0], : shape[1]]
        return np.tensordot((3, 5, 7, 900) @ affine, [column, row, np.full(shape, z), np.ones(shape)], 1)

    affine = make_affine()
    affine[1, 2] = shear
    voxels = np.rint([compute_ramp(affine, z, (30, 26)) for z in indices]).astype(np.int16)
    thicknesses = [2.5] * 3 + [2.5 if indices[-1] == 5 else 5] * 3
    write_series("src/ct", voxels, affine, list(indices), per_slice={"SliceThickness": thicknesses})
    run_convert()
    [actual], new_affine = load_cases(), load_lps_affine("data/images/ct.nii.gz")
    assert np.count_nonzero(new_affine[:3, :3].round(6)) == 3 and len(actual) == round(indices[-1]) + 1
    expected = np.array([compute_ramp(new_affine, z, actual.shape[1:]) for z in range(len(actual))])
    assert np.abs(actual - expected)[:, 6:-6].max() <= 1


def test_sections_with_steps_of_their_own_are_no_gap():
    indices = [0, 1, 2, 3, 4.3, 6, 7.7, 9.4]
    write_series("src/ct", make_voxels(shape=(8, 30, 26)), indices=indices)
    assert run_convert().records[0]["size"] == [26, 30, 10]
    write_series("gap/ct", make_voxels(shape=(8, 30, 26)), indices=[0, 1, 2, 3, 5, 7, 9, 11])
    assert "gap of 5 mm" in str(get_stop(augctl.convert, "gap"))


def test_dose_plan_and_localiser_are_no_images():
    write_series("src/ct")
    write_series("src/ct", make_voxels()[:1], make_affine(degrees=(0, 0, 90)), prefix="reference")
    write_series("src/scout", make_voxels()[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_instance("src/dose.dcm", "RTDOSE", make_voxels().astype(np.uint16))
    save_instance("src/plan.dcm", "RTPLAN")
    shutil.copy(PYDICOM_FILES / "dicomdirtests/DICOMDIR", "src")
    conversion = run_convert()
    assert [row["case"] for row in read_table()] == ["ct"] and not Path("data/labels").exists()
    assert "1 RTDOSE file, 1 RTPLAN file, 2 localiser" in join_notices(conversion)


@pytest.mark.parametrize("name", ["ct/2", "rs.dcm"])
def test_truncated_file_is_named(name):
    write_patient("src")
    content = Path("src", name).read_bytes()
    for length in (*range(132, len(content), len(content) // 25), len(content) - 2):
        Path("src", name).write_bytes(content[:length])
        assert f"src/{name}: " in str(get_stop(augctl.convert, "src", jobs=1)), length
        assert not Path("stopped").exists()


@pytest.mark.parametrize(
    "attributes", [{"Rows": 60000, "Columns": 60000}, {"NumberOfFrames": 2**31 - 1}, {"Rows": 0}]
)
def test_impossible_size_is_refused(attributes):
    dataset = save_instance("src/a.dcm", "DX", make_voxels()[0])
    dataset.update(attributes)
    dataset.save_as("src/a.dcm")
    assert "a.dcm: its" in str(get_stop(augctl.convert, "src"))


def test_phases_that_no_attribute_separates_are_an_error():
    for prefix in "ab":
        write_series("src/mr", prefix=prefix, InstanceNumber=None)
    assert "no attribute that separates their phases" in str(get_stop(augctl.convert, "src"))
