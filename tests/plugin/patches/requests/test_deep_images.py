import io

import numpy as np
from PIL import Image

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
FILES = {
    "PNG of 16 bits": (GREY.astype(np.uint16) * 257, "PNG"),
    "TIFF of 16 bits, high byte first": ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
    "PGM of 16 bits": (GREY.astype(np.int32) * 257, "PPM"),
    "TIFF of floats": (GREY.astype(np.float32) / 255, "TIFF"),
    "TIFF of small integers in 32 bits": (GREY.astype(np.int32), "TIFF"),
    "PNG of 8 bits": (GREY, "PNG"),
}


def saved(values, kind, **options):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind, **options)
    return file.getvalue()


def read_both_ways(files):
    from vllm.multimodal.media import ImageMediaIO
    from vllm.multimodal.parse import MultiModalDataParser

    def read(data):
        given = MultiModalDataParser().parse_mm_data({"image": Image.open(io.BytesIO(data))})["image"].get(0)
        return [np.asarray(image)[..., 0].tolist() for image in (ImageMediaIO().load_bytes(data).media, given)]

    return {name: read(data) for name, data in files.items()}


def test_a_grey_image_looks_the_same_at_any_depth(in_patched_vllm):
    files = {name: saved(*file) for name, file in FILES.items()}
    files["clear"] = saved(*FILES["PNG of 16 bits"], transparency=5 * 257)
    images = in_patched_vllm(read_both_ways, files)
    assert images.pop("clear") == [np.where(GREY == 5, 255, GREY).tolist()] * 2
    assert [name for name, both in images.items() if both != [GREY.tolist()] * 2] == []
