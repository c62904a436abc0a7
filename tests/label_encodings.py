"""Labels as palette images, Slicer segmentations and files per structure."""

import gzip

import numpy as np
import SimpleITK as sitk
from helpers import write_text_file
from phantoms import make_phantom_arrays, save_voxels, write_phantom_dataset
from PIL import Image

CASE_IDS = "abcd"


def make_palette_image(classes, *colours):
    image = Image.fromarray(classes.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def write_slicer_segmentation(path, layers, segments, origin=(0, 0, 0)):
    """Write a .seg.nrrd file as 3D Slicer does. Each of `segments` is a (name, layer, value) tuple."""
    array = np.stack(layers).astype(np.uint8)
    is_layered = len(layers) > 1
    fields = {
        "type": "unsigned char",
        "dimension": 3 + is_layered,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, array.shape[1 - is_layered :])),
        "space directions": "none " * is_layered + "(1,0,0) (0,1,0) (0,0,1)",
        "kinds": "list " * is_layered + "domain domain domain",
        "encoding": "gzip",
        "space origin": str(tuple(origin)).replace(" ", ""),
    }
    text = "NRRD0004\n" + "".join(f"{key}: {value}\n" for key, value in fields.items())
    for index, (name, layer, value) in enumerate(segments):
        prefix = f"Segment{index}"
        text += f"{prefix}_Name:={name}\n{prefix}_Layer:={layer}\n{prefix}_LabelValue:={value}\n"
    write_text_file(path, "").write_bytes(f"{text}\n".encode() + gzip.compress(array.tobytes("F")))


def read_slicer_segments(path):
    image = sitk.ReadImage(str(path))
    array = sitk.GetArrayFromImage(image)
    layers = array.T if array.ndim == 4 else array.T[None]
    metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    masks = {}
    for key, name in metadata.items():
        if key.endswith("_Name"):
            prefix = key.removesuffix("_Name")
            masks[name] = layers[int(metadata[f"{prefix}_Layer"])] == int(metadata[f"{prefix}_LabelValue"])
    return masks


STRUCTURE_NAMES = {"organ": "liver", "lesion": "tumour", "other": "spleen"}


def write_structure_dataset(encoding):
    """Write three structures per case, of which the tumour lies in the liver. Case d has no tumour."""
    write_phantom_dataset({"images/{0}.nrrd": "image"}, CASE_IDS)
    for index, case in enumerate(CASE_IDS):
        phantom = make_phantom_arrays(case, True)
        masks = {
            name: phantom[structure]
            for structure, name in STRUCTURE_NAMES.items()
            if (case, name) != ("d", "tumour")
        }
        order = list(masks)[:: -1 if index % 2 else 1]
        if encoding == "files":
            for name, mask in masks.items():
                save_voxels(f"data/labels/{case}/{name}.nrrd", mask)
        elif encoding == "layers":
            write_slicer_segmentation(
                f"data/labels/{case}.seg.nrrd",
                [masks[name] for name in order],
                [(name, layer, 1) for layer, name in enumerate(order)],
            )
        else:
            label_map = np.zeros_like(phantom["organ"])
            for name, mask in masks.items():
                label_map[mask > 0] = order.index(name) + 1
            write_slicer_segmentation(
                f"data/labels/{case}.seg.nrrd",
                [label_map],
                [(name, 0, value) for value, name in enumerate(order, 1)],
            )
