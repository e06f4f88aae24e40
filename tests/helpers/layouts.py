"""Small datasets in the layouts of YOLO and VOC, paired folders and zip archives."""

import shutil
import zipfile

from tests.helpers.support import encode, photo


def write(root, files):
    """`files` has the text or bytes for each path."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def voc_xml(objects, width=64, height=48):
    """Each object is a name, the four numbers of its box, and whether it is difficult."""
    entries = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox><xmin>{left}</xmin>"
        f"<ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom, difficult in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>renamed.jpg</filename>{size}\n{entries}</annotation>"


def write_yolo(root):
    files = {
        "data.yaml": "train: images/train\nval: images/val\nnames: [stop, no, 007]\n",
        "labels/train/0.txt": "0 0.5 0.5 0.25 0.5\n2 0.25 0.125 0.5 0.25\n",
        "labels/train/1.txt": "",
        "labels/train/3.txt": "1 0.25 0.5 0.75 0.25 0.5 1\n",
        "labels/train/classes.txt": "stop\nno\n007\n",
        "labels/val/4.txt": "1 0.5 0.5 1 1",
    }
    for number, split in enumerate(["train"] * 4 + ["val"]):
        files[f"images/{split}/{number}.jpg"] = encode(photo(seed=number))
    return write(root, files)


def write_voc(root):
    objects = [
        [("dog", 1, 1, 64, 48, 0), ("cat", 5, 7, 20, 30, 1)],
        [],
        [("cat", 9, 3, 9, 3, 0)],
        [("ant", 2.5, 2, 8, 8, 0)],
    ]
    files = {
        "ImageSets/Main/train.txt": "0\n1\n2\n",
        "ImageSets/Main/val.txt": "3\n",
        "ImageSets/Main/trainval.txt": "0\n1\n2\n3\n",
        "ImageSets/Main/cat_train.txt": "0 0\n1 -1\n2 1\n",
        "ImageSets/Segmentation/train.txt": "2\n",
    }
    for number, own in enumerate(objects):
        files[f"Annotations/{number}.xml"] = voc_xml(own)
        files[f"JPEGImages/{number}.jpg"] = encode(photo(seed=number))
    return write(root, files)


def write_scans(root, count=4):
    for number in range(count):
        image = photo(seed=number)
        mask = encode(image.convert("L").point(lambda value: value // 100), "PNG")
        write(root, {f"images/{number}.jpg": encode(image), f"masks/{number}.png": mask})
    return root


def write_examples(place):
    """Writes what the manual's examples speak of, given its `photos`."""
    write_yolo(place / "signs")
    write_voc(place / "VOC2012")
    write_scans(place / "scans")
    shutil.make_archive(place / "photos", "zip", place, "photos")
    write_zip(place / "captioned.zip", {"0.jpg": encode(photo()), "0.txt": "A photo."})
