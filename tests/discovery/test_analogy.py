import pytest

from augctl.discovery.analogy import make_renamer


@pytest.mark.parametrize(
    ("model_image", "image", "model_label", "expected_label"),
    [
        ("images/img7_t1.png", "images/img12_t1.png", "masks/seg-7.png", "masks/seg-12.png"),
        ("images/img001.png", "images/img020.png", "manual1/1.png", "manual1/20.png"),
        ("images/01.png", "images/02.png", "gt/manual1_01.png", "gt/manual1_02.png"),
        (
            "set_1/c_01/c_01_ct.nii",
            "set_1/c_19/c_19_ct.nii",
            "set_1/c_01/c_01_rib1.nii",
            "set_1/c_19/c_19_rib1.nii",
        ),
        ("A2/A2_scan/A2.bmp", "A3/A3_scan/A3.bmp", "A2/A2_roi/A2_roi.bmp", "A3/A3_roi/A3_roi.bmp"),
        ("i/S-00_tra_6.nii", "i/S-01_tra_7.nii", "m/S-00-F1-tra.nii", "m/S-01-F1-tra.nii"),
        ("ill/ill (4).png", "all well/well (9).png", "ill/ill (4)_m.png", "all well/well (9)_m.png"),
    ],
)
def test_a_label_is_renamed_as_its_image_is(model_image, image, model_label, expected_label):
    assert make_renamer(model_image, image)(model_label) == expected_label
