"""Four photos of ImageNet's flat validation folder, and each usual way of labelling them."""

import shutil
from pathlib import Path

import numpy as np
from samples import make_images, png
from scipy.io import savemat

from plainnet.data.known import imagenet_classes

ALL = list(imagenet_classes())
WNIDS = [ALL[970], ALL[0], ALL[65], ALL[970]]  # of validation photos 1 to 4
STEMS = [f"ILSVRC2012_val_{number:08}" for number in range(1, 5)]
IMAGES = make_images(12, side=8)[0]


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_photos(root):
    for index, (stem, wnid) in enumerate(zip(STEMS, WNIDS, strict=True)):
        put(f"{root}/val/{stem}.JPEG", png(IMAGES[index]))
        put(f"{root}/train/{wnid}/{wnid}_{index}.JPEG", png(IMAGES[4 + index]))


def kaggle(root):
    rows = [f"{stem},{wnid} 85 1 499 272 {wnid} 1 2 3 4" for stem, wnid in zip(STEMS, WNIDS, strict=True)]
    put(f"{root}/LOC_val_solution.csv", "\r\n".join(["ImageId,PredictionString", *rows[::-1]]))


def tensorflow(root):
    put(f"{root}/imagenet_2012_validation_synset_labels.txt", "\n".join(WNIDS) + "\n")


def caffe(root):
    put(f"{root}/val.txt", "".join(f"{s}.JPEG {ALL.index(wnid)}\n" for s, wnid in zip(STEMS, WNIDS, strict=True)))


def devkit(root):
    order = ALL[::-1]
    folder = f"{root}/ILSVRC2012_devkit_t12/data"
    put(f"{folder}/ILSVRC2012_validation_ground_truth.txt", "".join(f"{order.index(wnid) + 1}\n" for wnid in WNIDS))
    synsets = np.array(list(enumerate(order, start=1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(f"{folder}/meta.mat", {"synsets": synsets[:, None]})


def packed_devkit(root):
    devkit(f"{root}-unpacked")
    shutil.make_archive(f"{root}/ILSVRC2012_devkit_t12", "gztar", f"{root}-unpacked")


LABEL_WRITERS = kaggle, tensorflow, caffe, devkit, packed_devkit
