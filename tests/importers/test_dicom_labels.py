"""Link RTSTRUCT and SEG to their series, and place them on its grid."""

import gc
import shutil
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from exports import (
    assert_structures,
    find_file,
    join_notices,
    load_lps_affine,
    load_voxels,
    make_affine,
    make_box,
    make_item,
    make_reference,
    make_uid,
    make_voxels,
    outline_box,
    read_structures,
    read_table,
    run_convert,
    save_instance,
    write_patient,
    write_rtstruct,
    write_seg,
    write_series,
)
from pydicom.sr.codedict import codes
from remedies import get_stop, list_runnable_remedies, to_arguments

import augctl


def compute_positions(affine, shape):
    """Return the LPS position of each voxel of a (z, y, x) array."""
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape)[::-1], 0, -1))


def sample_nearest(mask, mask_affine, affine, shape):
    indices = np.rint(
        nibabel.affines.apply_affine(np.linalg.inv(mask_affine), compute_positions(affine, shape))
    )
    is_inside = ((indices >= 0) & (indices < mask.shape[::-1])).all(axis=-1)
    return is_inside & mask[*np.moveaxis(np.where(is_inside[..., None], indices, 0).astype(int), -1, 0)[::-1]]


@pytest.mark.parametrize("reference", ["instances", "series", "frame"])
def test_nested_contours_on_oblique_slices(reference):
    affine = make_affine(degrees=(25, -40, 70))
    series = write_series("src/mr", affine=affine, modality="MR")
    write_series("src/other", PatientID="PID-2")
    ring = [*outline_box([1, 2, 2, 9], (3, 20), (3, 20), affine), *outline_box([2], (6, 16), (6, 16), affine)]
    island, point = outline_box([2], (9, 11), (9, 11), affine), outline_box([0], affine=affine)[0][:1]
    write_rtstruct(
        "src/rs.dcm", series, {"ring": [*ring, *island], "isocentre": [point], "empty": []}, reference
    )
    conversion = run_convert()
    expected = (
        make_box([1, 2], (3, 20), (3, 20)) ^ make_box([2], (6, 16), (6, 16)) ^ make_box([2], (9, 11), (9, 11))
    )
    assert_structures({"ring": expected})
    for text in ("1 of ring", "1 point", "left out 1 image that nobody annotated: other"):
        assert text in join_notices(conversion)


@pytest.mark.parametrize("step", [0.4, 2.5, 5, 6.1])
@pytest.mark.parametrize("degrees", [(0, 0, 0), (30, 0, 0), (0, 25, 10), (0, 90, 0)])
@pytest.mark.parametrize("modality", ["RTSTRUCT", "SEG"])
def test_label_on_another_grid(modality, degrees, step):
    affine, shape = make_affine(), (14, 30, 26)
    series = write_series("src/ct", make_voxels(shape=shape))
    label_affine, depth = make_affine((0.6, 1.3, step), degrees=degrees), round(15 / step)
    label_affine[:3, 3] = (0.13, 1.07, 46.31) - label_affine[:3, :3] @ (8, 10, depth / 2)
    mask = make_box(range(1, depth + 1), shape=(depth + 2, 18, 16))
    if modality == "SEG":
        write_seg("src/label.dcm", series, mask, label_affine)
    else:
        write_rtstruct(
            "src/label.dcm", series, {"Liver": outline_box(range(1, depth + 1), affine=label_affine)}, "frame"
        )
    run_convert()
    actual, expected = read_structures()["Liver"], sample_nearest(mask, label_affine, affine, shape)
    assert expected.sum() > 300 and (actual != expected).sum() <= (
        0.02 * expected.sum() if modality == "RTSTRUCT" else 0
    )


@pytest.mark.parametrize("slices", [[2], [1, 4]])
def test_few_sections_without_a_spacing_fill_only_their_slices(slices):
    series = write_series("src/ct")
    write_rtstruct("src/rs.dcm", series, {"GTV": outline_box(slices)}, "frame")
    seg = write_seg("src/seg.dcm", series, make_box(slices), make_affine())
    for groups in seg.PerFrameFunctionalGroupsSequence:
        groups.PixelMeasuresSequence[0].update({"SpacingBetweenSlices": None, "SliceThickness": 10})
    seg.save_as("src/seg.dcm")
    run_convert()
    assert_structures({"GTV": make_box(slices), "Liver": make_box(slices)})


def test_skipped_slices_are_reported_and_not_filled():
    series = write_series("src/ct", make_voxels(shape=(9, 30, 26)))
    write_rtstruct("src/rs.dcm", series, {"GTV": outline_box([0, 2, 4, 6])})
    assert "GTV skips slices" in join_notices(run_convert())
    assert_structures({"GTV": make_box([0, 2, 4, 6], shape=(9, 30, 26))})


@pytest.mark.parametrize("modality", ["RTSTRUCT", "SEG"])
def test_labels_follow_a_tilted_and_uneven_series(modality):
    affine, indices = make_affine(), [0, 1, 2, 4, 6, 8]
    affine[1, 2] = 1.8  # two rows for each step
    mask = make_box([1, 2, 3, 4])
    series = write_series(
        "src/ct",
        mask.astype(np.int16) * 90,
        affine,
        indices,
        per_slice={"SliceThickness": [2.5] * 3 + [5] * 3},
    )
    if modality == "SEG":
        write_seg("src/label.dcm", series, make_box(indices[1:5], shape=(9, 30, 26)), affine)
    else:
        write_rtstruct("src/label.dcm", series, {"Liver": outline_box(indices[1:5], affine=affine)})
    run_convert()
    label, image = read_structures()["Liver"], load_voxels("data/images/ct.nii.gz")
    np.testing.assert_array_equal(label[indices], image[indices] == 90)
    assert list(label.sum(axis=(1, 2))) == [0, *[80] * 6, 0, 0]


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.filterwarnings("ignore")
def test_seg_written_by_highdicom(segmentation_type):
    blank = dict.fromkeys(
        (
            "PatientName",
            "PatientBirthDate",
            "PatientSex",
            "StudyID",
            "StudyDate",
            "StudyTime",
            "AccessionNumber",
        ),
        "",
    )
    series = write_series("src/ct", make_voxels(shape=(6, 29, 27)), SliceThickness=2.5, **blank)
    masks = {
        "Liver": make_box([1, 4], shape=(6, 29, 27)),
        "Mass": make_box([4, 5], (20, 29), (0, 27), (6, 29, 27)),
    }
    pixels = np.stack(list(masks.values()), axis=-1)
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Liver, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    if segmentation_type == "FRACTIONAL":
        pixels = np.where(pixels, 0.55, 0.45)
    arguments = make_uid("seg"), 1, make_uid("instance"), 1, *"abcd"
    highdicom.seg.Segmentation(series, pixels, segmentation_type, segments, *arguments).save_as("src/seg.dcm")
    gc.collect()  # highdicom leaves a database open, whose warning would fail a later test.
    run_convert()
    assert_structures(masks)


def test_seg_of_an_x_ray_is_placed_by_reference():
    images = [save_instance(f"src/{name}.dcm", "DX", make_voxels()[0]) for name in "ab"]
    groups = make_item(
        DerivationImageSequence=[make_item(SourceImageSequence=[make_reference(images[1])])],
        SegmentIdentificationSequence=[make_item(ReferencedSegmentNumber=1)],
    )
    attributes = {
        "SegmentSequence": [make_item(SegmentNumber=1, SegmentLabel="rib")],
        "SegmentationType": "BINARY",
    }
    save_instance(
        "src/seg.dcm",
        "SEG",
        make_box([0])[0].astype(np.uint8),
        PerFrameFunctionalGroupsSequence=[groups],
        **attributes,
    )
    run_convert()
    assert_structures({"rib": make_box([0])[:1]}, "b")
    assert len(read_table()) == 1


def test_label_belongs_to_the_phase_that_it_refers_to(run_cli):
    phases = [write_series("src/ct", make_voxels(n), prefix=f"{n}_", AcquisitionNumber=n) for n in (1, 2)]
    write_rtstruct("src/rs.dcm", phases[1], {"GTV": outline_box([2])})
    run_convert()
    np.testing.assert_array_equal(load_voxels(find_file("data/images")), make_voxels(2))
    assert run_convert(series="phase1", dry_run=True).records[0]["structures"] == {}

    write_rtstruct("src/rs.dcm", phases[1], {"GTV": outline_box([2])}, "series")
    remedies = list_runnable_remedies(get_stop(augctl.convert, "src"))
    for number in (1, 2):
        run_cli("convert", "src", f"data{number}", *to_arguments(remedies[number - 1]))
        np.testing.assert_array_equal(load_voxels(find_file(f"data{number}/images")), make_voxels(number))


def test_label_without_its_series(run_cli):
    for patient in "ab":
        write_patient(f"src/{patient}", f"PID-{patient}", FrameOfReferenceUID="1.2.3")
    shutil.rmtree("src/b/ct")
    error = get_stop(augctl.convert, "src")
    assert "b/rs.dcm: the series" in str(error)
    assert "b/rs.dcm" in run_cli("convert", "src", "data", *to_arguments(error.remedies[0])).err
    assert len(read_table()) == 1


def test_two_structure_sets_are_never_united_where_they_overlap():
    series = write_series("src/ct")
    write_rtstruct(
        "src/a.dcm", series, {"GTV": outline_box([1, 2]), "node": outline_box([4]), "cord": outline_box([0])}
    )
    write_rtstruct(
        "src/b.dcm", series, {"GTV": outline_box([2, 3]), "node": outline_box([5]), "cord": outline_box([0])}
    )
    assert "two annotations of GTV overlap" in join_notices(run_convert())
    masks = map(make_box, ([1, 2], [2, 3], [4, 5], [0]))
    assert_structures(dict(zip(("GTV", "GTV (version 2)", "node", "cord"), masks, strict=True)))


def write_pet_ct(directory, patient):
    """Write a labelled CT, and a PET on a coarser grid whose values are linear in the position."""
    write_patient(directory, patient, SeriesDescription="CT for PET")
    affine = make_affine((3, 3, 3.3), (-16, -17, 25))
    values = np.rint(compute_positions(affine, (8, 14, 12)) @ (20, 30, 10) + 2000).astype(np.int16)
    write_series(
        f"{directory}/emission",
        values,
        affine,
        modality="PT",
        PatientID=patient,
        RescaleSlope=0.5,
        SeriesDescription="PET CT AC",
    )


def test_channels_are_on_the_grid_of_the_first(run_cli):
    for index in range(2):
        write_pet_ct(f"src/p{index}", f"PID-900{index}")
    write_patient("src/p2", "PID-9002")
    assert "p2/ct (CT) has no pet" in run_cli("convert", "src", "data", "--channels", "ct,pet").err
    affine = load_lps_affine("data/images/p0_pet.nii.gz")
    np.testing.assert_allclose(affine, make_affine(), atol=1e-5)
    expected = (compute_positions(affine, (6, 30, 26)) @ (20, 30, 10) + 2000) / 2
    np.testing.assert_allclose(load_voxels("data/images/p0_pet.nii.gz"), expected, atol=0.3)
    assert [case.image.shape[0] for case in augctl.open("data").cases] == [2, 2]

    expected = sample_nearest(
        make_box([1, 2, 3], columns=(2, 6)),
        make_affine(),
        make_affine((3, 3, 3.3), (-16, -17, 25)),
        (8, 14, 12),
    )
    for index, options in enumerate(
        [{"channels": ["pet", "ct"]}, {"series": "PT"}, {"series": "emission"}, {"series": "ac"}]
    ):
        case = run_convert(out=f"data{index}", **options).records[0]["case"]
        assert_structures({"GTV": expected}, case, f"data{index}")
    with pytest.raises(augctl.UsageError, match="no series matches 'mr'; there are CT 'CT for PET'"):
        run_convert(series="mr")


def test_channels_of_one_frame_of_reference_are_paired_by_study():
    def write_channel(name, modality, study):
        write_series(f"src/{name}", modality=modality, StudyInstanceUID=make_uid(study))

    write_channel("a/ct", "CT", 1)
    write_channel("a/pet", "PT", 2)
    assert len(run_convert(channels="ct,pet").records) == 1
    write_channel("b/ct", "CT", 2)
    assert [record["source"] for record in run_convert(channels="ct,pet").records] == ["b/ct"]
    write_channel("c/pet", "PT", 2)
    assert "'pet' does not select one series" in str(get_stop(augctl.convert, "src", channels="ct,pet"))


def test_truncated_seg_is_named():
    write_seg("src/seg.dcm", write_series("src/ct"), make_box([1, 2]), make_affine())
    content = Path("src/seg.dcm").read_bytes()
    for length in range(200, len(content), len(content) // 20):
        Path("src/seg.dcm").write_bytes(content[:length])
        assert "src/seg.dcm: " in str(get_stop(augctl.convert, "src", jobs=1)), length


def test_contours_of_one_file_on_two_series_stay_apart():
    first, second = (
        write_series("src/t1", modality="MR"),
        write_series("src/t2", make_voxels(1), modality="MR"),
    )
    write_rtstruct("src/rs.dcm", first, {"GTV": outline_box([1, 3])})
    dataset = pydicom.dcmread("src/rs.dcm")
    for contour, image in zip(
        dataset.ROIContourSequence[0].ContourSequence, (first[1], second[3]), strict=True
    ):
        contour.ContourImageSequence = [make_reference(image)]
    dataset.save_as("src/rs.dcm")
    run_convert()
    assert_structures({"GTV": make_box([1])}, "t1")
    assert_structures({"GTV": make_box([3])}, "t2")


def test_structure_in_another_frame_of_reference_is_reported():
    series = write_series("src/ct")
    dataset = write_rtstruct("src/rs.dcm", series, {"GTV": outline_box([1]), "GTV_MR": outline_box([3])})
    for roi, frame_uid in zip(
        dataset.StructureSetROISequence, (series[0].FrameOfReferenceUID, "1.2.3"), strict=True
    ):
        roi.ReferencedFrameOfReferenceUID = frame_uid
    dataset.save_as("src/rs.dcm")
    assert "GTV_MR of rs.dcm is left out" in join_notices(run_convert())
    assert_structures({"GTV": make_box([1])})
