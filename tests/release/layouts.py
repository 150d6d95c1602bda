"""A miniature of each layout that the manual of release 4495d5f shows."""

import io
import json
import tarfile
import zlib
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

SIDE = 16
CLASSES = ("cat", "dog", "owl")
# For each arrangement of splits, the numbers of its images. Unpadded numbers sort differently by
# name and by value, so a change of order shows.
SPLITS = {
    "train_val": {"train": range(17), "val": range(17, 23)},
    "train_test": {"train": range(17), "test": range(17, 23)},
    "train_val_test": {"train": range(17), "val": range(17, 23), "test": range(23, 28)},
    "train_only": {"train": range(23)},
}
# Tables and annotation files list their images in this order, which is not sorted in any way.
ALL = [7 * number % 23 for number in range(23)]


def label(number):
    """Classes of unequal size."""
    return (0, 1, 0, 2, 0, 1)[number % 6]


def name(number):
    return CLASSES[label(number)]


def patient(number):
    return f"patient{5 * number % 9:03}"


def objects(number):
    """(class, corners) of each box. Some images have none, and the last class is rare."""
    boxes = [(label(number), (1, 2, 8, 9)), (0, (9, 8, 15, 14))]
    return [] if number % 7 == 5 else boxes[: 1 + number % 2]


def outline(corners):
    x1, y1, x2, y2 = corners
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_lines(path, lines):
    write(path, "".join(f"{line}\n" for line in lines))


def encoded(pixels, suffix=".png"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, Image.registered_extensions()[suffix])
    return file.getvalue()


def noise(key, shape=(SIDE, SIDE, 3)):
    return np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 256, shape, np.uint8)


def picture(path):
    write(path, encoded(noise(path), Path(path).suffix))


def pictures(folder, numbers, suffix=".png"):
    for number in numbers:
        picture(f"{folder}/{number}{suffix}")


def picture_and_mask(path, mask_path, number):
    """A red or a green rectangle on dark noise, which a segmenter learns in a few steps."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[2:12, number % 5 : 10 + number % 5] = 1 + number % 2
    colours = np.array([(0, 0, 0), (190, 0, 0), (0, 190, 0)], np.uint8)
    write(path, encoded(colours[mask] + noise(path) // 4, Path(path).suffix))
    write(mask_path, encoded(mask))


def class_folders(root, numbers):
    for number in numbers:
        picture(f"{root}/{name(number)}/{number}.png")


def write_folders():
    pictures("flat", ALL)
    class_folders("classes", ALL)
    class_folders("classes_other", range(30, 44))
    for arrangement, splits in SPLITS.items():
        for split, numbers in splits.items():
            class_folders(f"classes_{arrangement}/{split}", numbers)
    for split, numbers in SPLITS["train_val"].items():
        pictures(f"flat_train_val/{split}", numbers)
        class_folders(f"classes_train_valid/{split.replace('val', 'valid')}", numbers)
    for root, unlabelled in (("unlabelled_test", "test"), ("unlabelled_extra", "unlabeled")):
        class_folders(f"{root}/train", ALL)
        pictures(f"{root}/{unlabelled}", range(30, 36))
    pictures("labels_only_in_val/train", range(30, 40))
    class_folders("labels_only_in_val/val", ALL)
    for number in ALL:
        picture(f"patients/{patient(number)}/{number}.png")
        picture(f"class_patient/{name(number)}/{patient(number)}/{number}.png")
        picture(f"patient_class/{patient(number)}/{name(number)}/{number}.png")
        picture(
            f"splits_in_classes/{name(number)}/{'test' if number > 16 else 'train'}/{number}.png"
        )
        picture(f"other_classes/{('ant', 'bee')[number % 2]}/{number}.png")
        write(f"scenes/{name(number)}/{number}.png", encoded(noise(number, (SIDE, 24, 3))))


def write_tables():
    def table(file, header, row, numbers=ALL):
        rows = (f"pool/{number}.png{row(number)}" for number in numbers)
        write_lines(file, [header, *rows] if header else rows)

    def split(number, held):
        return held if number > 16 else "train"

    def flags(number):
        return f",{number % 2},{int(number % 3 == 0)},{(1, 0, 0, -1, 0)[number % 5]}"

    pictures("pool", range(30))
    table("paths.txt", None, lambda n: "")
    table("list.txt", None, lambda n: f" {label(n)}")
    table("table.csv", "file,label", lambda n: f",{name(n)}")
    table("few.csv", "path,label", lambda n: f",{name(n)}", ALL[:12])
    table("partly.csv", "path,label", lambda n: f",{name(n) if n % 5 else ''}")
    table("groups.csv", "file,label,patient", lambda n: f",{name(n)},{patient(n)}")
    table(
        "partly_groups.csv",
        "file,label,patient",
        lambda n: f",{name(n) if n % 5 else ''},{patient(n)}",
    )
    table("split_val.csv", "file,label,split", lambda n: f",{name(n)},{split(n, 'val')}")
    table("split_test.csv", "file,label,split", lambda n: f",{name(n)},{split(n, 'test')}")
    table("folds.csv", "file,label,fold", lambda n: f",{name(n)},{n % 5}")
    table("flags.csv", "file,cat,dog,owl", flags)
    table("flags_groups.csv", "file,cat,dog,owl,patient", lambda n: f"{flags(n)},{patient(n)}")
    table("tags.csv", "file,labels", lambda n: f",{name(n)}{';wet' * (n % 4 == 0)}")
    rows = (dict(file_name=f"pool/{n}.png", label=name(n)) for n in ALL)
    write_lines("rows.jsonl", map(json.dumps, rows))
    pictures("kaggle/images", ALL)
    write_lines("kaggle/labels.csv", ["id,label", *(f"{n},{name(n)}" for n in ALL)])
    class_folders("split_lists/images", range(25))
    for part, numbers in SPLITS["train_test"].items():
        write_lines(f"split_lists/meta/{part}.txt", (f"{name(n)}/{n}" for n in numbers))
        pictures(f"imagefolder/{part}", numbers)
        rows = (f"{n}.png,{name(n)}" for n in numbers)
        write_lines(f"imagefolder/{part}/metadata.csv", ["file_name,label", *rows])


def write_tar(path, numbers, labelled=True):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            members = {"png": encoded(noise(number)), "cls": str(label(number)).encode()}
            for suffix in ("png", "cls") if labelled else ("png",):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(members[suffix])
                tar.addfile(member, io.BytesIO(members[suffix]))


def write_parquet(path, numbers):
    Path(path).parent.mkdir(exist_ok=True)
    features = dict(image={"_type": "Image"}, label={"_type": "ClassLabel", "names": CLASSES})
    columns = dict(
        image=[dict(bytes=encoded(noise(n)), path=f"{n}.png") for n in numbers],
        label=[label(n) for n in numbers],
        patient=[patient(n) for n in numbers],
    )
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=5)


def write_video(path, seconds):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=2)
        stream.width = stream.height = SIDE
        for frame in range(2 * seconds):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(noise((path, frame)))))
        video.mux(stream.encode())


def write_containers():
    write_tar("tars/part-0.tar", ALL[:12])
    write_tar("tars/part-1.tar", ALL[12:])
    write_tar("unlabelled.tar", ALL, labelled=False)
    write_parquet("one.parquet", ALL)
    for split, numbers in SPLITS["train_val"].items():
        write_tar(f"tars_train_val/{split}-0.tar", numbers)
    for split, numbers in SPLITS["train_test"].items():
        write_parquet(f"parquet_train_test/{split}-00000-of-00001.parquet", numbers)
    for number in range(10):
        write_video(f"videos/{name(number)}/{number}.mp4", 2 + number % 3)


def write_coco(file, folder, numbers):
    pictures(folder, numbers)
    images = [dict(id=n, file_name=f"{n}.png", width=SIDE, height=SIDE) for n in numbers]
    annotations = [
        dict(
            id=2 * number + index,
            image_id=number,
            category_id=category + 1,
            bbox=[x1, y1, x2 - x1, y2 - y1],
            segmentation=[outline((x1, y1, x2, y2))],
            iscrowd=int(number == 8),
        )
        for number in numbers
        for index, (category, (x1, y1, x2, y2)) in enumerate(objects(number))
    ]
    categories = [dict(id=index + 1, name=each) for index, each in enumerate(CLASSES)]
    write(file, json.dumps(dict(images=images, annotations=annotations, categories=categories)))


def write_voc(labels, folder, numbers):
    pictures(folder, numbers, ".jpg")
    for number in numbers:
        boxes = "".join(
            f"<object><name>{CLASSES[category]}</name><difficult>{int(number == 8)}</difficult>"
            f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"
            "</object>"
            for category, (x1, y1, x2, y2) in objects(number)
        )
        size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
        content = f"<annotation><filename>{number}.jpg</filename>{size}{boxes}</annotation>"
        write(f"{labels}/{number}.xml", content)


def write_yolo(labels, folder, numbers, polygons=False):
    def line(category, corners):
        x1, y1, x2, y2 = shares = np.divide(corners, SIDE)
        values = outline(shares) if polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        return " ".join(map(str, [category, *values]))

    pictures(folder, numbers)
    for number in filter(objects, numbers):
        write_lines(f"{labels}/{number}.txt", (line(*each) for each in objects(number)))


def write_labelme(folder, numbers):
    pictures(folder, numbers)
    for number in numbers:
        shapes = [
            dict(label=CLASSES[category], shape_type="rectangle", points=[box[:2], box[2:]])
            for category, box in objects(number)
        ]
        content = dict(version="5.4.1", flags={}, shapes=shapes, imagePath=f"{number}.png")
        content |= dict(imageData=None, imageHeight=SIDE, imageWidth=SIDE)
        write(f"{folder}/{number}.json", json.dumps(content))


def write_cvat(root, subsets):
    lines = ["<annotations>", "<version>1.1</version>"]
    for subset, numbers in subsets.items():
        pictures(f"{root}/images/{subset}", numbers)
        for number in numbers:
            size = f'width="{SIDE}" height="{SIDE}"'
            lines.append(f'<image id="{number}" name="{number}.png" subset="{subset}" {size}>')
            lines += [
                f'<box label="{CLASSES[category]}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
                for category, (x1, y1, x2, y2) in objects(number)
            ]
            lines.append("</image>")
    write_lines(f"{root}/annotations.xml", [*lines, "</annotations>"])


def write_box_table(folder, numbers, **columns):
    pictures(folder, numbers)
    lines = [",".join(["filename", "class", "xmin", "ymin", "xmax", "ymax", *columns])]
    for number in numbers:
        more = [column(number) for column in columns.values()]
        for cells in [(CLASSES[c], *box) for c, box in objects(number)] or [[""] * 5]:
            lines.append(",".join(map(str, [f"{number}.png", *cells, *more])))
    write_lines(f"{folder}/_annotations.csv", lines)


def write_boxes():
    names = f"names: [{', '.join(CLASSES)}]"
    for arrangement, splits in SPLITS.items():
        coco, voc, yolo = (f"{kind}_{arrangement}" for kind in ("coco", "voc", "yolo"))
        for split, numbers in splits.items():
            write_coco(
                f"{coco}/annotations/instances_{split}2017.json", f"{coco}/{split}2017", numbers
            )
            write_voc(f"{voc}/Annotations", f"{voc}/JPEGImages", numbers)
            write_lines(f"{voc}/ImageSets/Main/{split}.txt", numbers)
            write_yolo(f"{yolo}/labels/{split}", f"{yolo}/images/{split}", numbers)
        write_lines(f"{yolo}/data.yaml", [*(f"{s}: images/{s}" for s in splits), names])
    write_coco("coco/result.json", "coco/images", ALL)
    write_coco("coco_other/result.json", "coco_other/images", range(30, 38))
    write_coco("coco_files/whole.json", "coco_files/images", ALL)
    write_coco("coco_files/part.json", "coco_files/images", ALL[:6])
    write_voc("voc", "voc", ALL)
    pictures("voc", range(30, 33), ".jpg")
    write_yolo("yolo/labels", "yolo/images", ALL)
    write_yolo("yolo_polygons/labels", "yolo_polygons/images", ALL, polygons=True)
    for root in ("yolo", "yolo_polygons"):
        write_lines(f"{root}/classes.txt", CLASSES)
    write_yolo("yolo_val_is_train/labels", "yolo_val_is_train/images", ALL)
    write_lines("yolo_val_is_train/data.yaml", ["train: images", "val: images", names])
    write_voc("voc_overlap/Annotations", "voc_overlap/JPEGImages", ALL)
    write_lines("voc_overlap/ImageSets/Main/trainval.txt", ALL)
    write_lines("voc_overlap/ImageSets/Main/val.txt", ALL[:6])
    write_labelme("labelme", ALL)
    write_cvat("cvat", {"default": ALL})
    write_cvat("cvat_train_val", SPLITS["train_val"])
    write_box_table("box_table", ALL)
    write_box_table("box_table_groups", ALL, patient=patient)
    write_box_table("box_table_split", ALL, split=lambda n: "val" if n > 16 else "train")
    for root in ("labelme", "box_table"):
        pictures(root, range(30, 33))
    for split, numbers in zip(("train", "valid"), SPLITS["train_val"].values()):
        folder = f"coco_roboflow/{split}"
        write_coco(f"{folder}/_annotations.coco.json", folder, numbers)
        write_voc(f"voc_roboflow/{split}", f"voc_roboflow/{split}", numbers)
        write_labelme(f"labelme_train_val/{split}", numbers)
        write_box_table(f"box_table_roboflow/{split}", numbers)


def write_masks():
    def pairs(root, image, its_mask, numbers):
        write_lines(f"{root}/classes.txt", ["background", "cell", "wall"])
        for number in numbers:
            names = (f"{root}/{each}".format(number, patient(number)) for each in (image, its_mask))
            picture_and_mask(*names, number)

    pairs("masks", "images/{}.png", "masks/{}.png", ALL)
    pairs("masks_other", "images/{}.png", "masks/{}.png", range(30, 38))
    pairs("masks_partly", "images/{}.png", "masks/{}.png", ALL)
    pictures("masks_partly/images", range(100, 104))
    pairs("masks_patients", "images/{1}/{0}.png", "masks/{1}/{0}.png", ALL)
    pairs("masks_suffix", "{}.jpg", "{}_mask.png", ALL)
    pairs("masks_stated", "a/{}.png", "b/{}.png", ALL)
    for arrangement, splits in SPLITS.items():
        for split, numbers in splits.items():
            pairs(
                f"masks_{arrangement}", split + "/images/{}.png", split + "/masks/{}.png", numbers
            )
    for split, numbers in SPLITS["train_val"].items():
        pairs(
            "masks_splits_below", f"img_dir/{split}/{{}}.png", f"ann_dir/{split}/{{}}.png", numbers
        )
        pairs("masks_suffix_train_val", split + "/{}.jpg", split + "/{}_mask.png", numbers)
    for root in ("masks_voc", "masks_voc_train_only"):
        pairs(root, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", ALL)
        write_lines(f"{root}/ImageSets/Segmentation/train.txt", ALL[:19])
    write_lines("masks_voc/ImageSets/Segmentation/val.txt", ALL[17:])


def write_bands():
    """Class folders of 16-bit images with five bands."""
    for number in ALL:
        path = Path(f"bands/{name(number)}/{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        values = 1000 + 9 * noise(number, (SIDE, SIDE, 5)).astype(np.uint16)
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")


def write_all():
    """Write every layout into the current folder."""
    write_folders()
    write_tables()
    write_containers()
    write_boxes()
    write_masks()
    write_bands()
