"""Generated images and folders of them."""

import io
import re
import tarfile
import zlib

import numpy as np
from PIL import Image


def picture(seed, width=24, height=16):
    """A smooth, colourful array that differs from seed to seed and is not symmetric."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def numbered(count, first=0):
    """Tiny images that all differ, as one array."""
    return np.arange(first, first + count, dtype=">u4").view(np.uint8).reshape(count, 2, 2)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def write_images(root, names, width=24, height=16):
    """Write `picture(n)` under the n-th name. A call for another split gives other pictures."""
    names = list(names)
    start = f"{root.name}/{names[0]}" if names else ""
    is_other = re.search(r"(^|[/_])(val|test|unlabel)[a-z]*\d*/", start.lower())
    for seed, name in enumerate(names, zlib.crc32(start.encode()) if is_other else 0):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        kind = "JPEG" if name.lower().endswith(".jpg") else "PNG"
        path.write_bytes(encoded(picture(seed, width, height), kind))
    return root


def class_folders(counts, prefix=""):
    return [f"{prefix}{name}/{n}.png" for name, count in counts.items() for n in range(count)]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def paths(images, root=None):
    return [images.path(i).removeprefix(f"{root}/" if root else "") for i in range(len(images))]


def class_names(images):
    return [images.classes[label] for label in images.labels]


def loaded(images, indices):
    return [images.load(int(index)) for index in indices]
