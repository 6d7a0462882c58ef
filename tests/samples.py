"""Small data sets in every layout, made from seeded noise."""

import gzip
import io
import json
import os
import pickle
import struct
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import plainnet
from plainnet.data.preprocessing import Preprocessing
from plainnet.data.reading import Reading
from plainnet.data.sources import locate, read_dataset
from plainnet.nets.options import vary

COLOURS = ("red", "green", "blue")
REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
HAS_VGG16 = isinstance(huggingface_hub.try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors"), str)
needs_vgg16 = pytest.mark.skipif(not HAS_VGG16, reason="the public VGG16 has not been downloaded")
CAN_EXPORT = find_spec("onnxruntime") is not None
needs_real_data = pytest.mark.skipif(not REAL_DATA.exists(), reason="the real data sets are not beside the checkout")


def skip_unless_it_can_export(name):
    if "onnx" in name or "export" in name:
        pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")


def make_images(count, seed=0, side=32):
    """Noise that is brighter in the channel of its label, so it can be learnt in a few steps."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 128, (count, side, side, 3), dtype=np.uint8)
    images[np.arange(count), :, :, labels] += 127
    return images, labels


def write_folders(root, images, labels, classes=COLOURS):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / classes[label] / f"{index:03}.png")
    return root


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def write_cifar_binary(root, train, test, hundred=False):
    root.mkdir(parents=True, exist_ok=True)
    for name, (images, labels) in zip(_cifar_names(hundred), (train, test), strict=True):
        columns = [np.full(len(labels), 19)] * hundred + [labels, planes(images)]
        (root / f"{name}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
    (root / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("\n".join(COLOURS) + "\n\n")
    return root


def write_cifar_python(root, train, test, hundred=False, protocol=2):
    root.mkdir(parents=True, exist_ok=True)
    prefix = b"fine_" if hundred else b""
    for name, (images, labels) in zip(_cifar_names(hundred), (train, test), strict=True):
        batch = {b"data": planes(images), prefix + b"labels": labels.tolist()}
        (root / name).write_bytes(pickle.dumps(batch, protocol))
    meta = {prefix + b"label_names": [name.encode() for name in COLOURS]}
    (root / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol))
    return root


def _cifar_names(hundred):
    return ("train", "test") if hundred else ("data_batch_1", "test_batch")


def write_idx(root, train, test, zipped=True):
    root.mkdir(parents=True, exist_ok=True)
    for prefix, (images, labels) in (("train", train), ("t10k", test)):
        for kind, array in (("images-idx3", images[..., 0]), ("labels-idx1", labels.astype(np.uint8))):
            content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            path = root / f"{prefix}-{kind}-ubyte{'.gz' if zipped else ''}"
            path.write_bytes(gzip.compress(content) if zipped else content)
    return root


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet(root, train, test, columns=("img", "label")):
    root.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": {columns[1]: {"names": COLOURS}}}})}
    for split, (images, labels) in (("train", train), ("test", test)):
        table = {columns[0]: [{"bytes": png(image), "path": ""} for image in images], columns[1]: labels}
        pyarrow.parquet.write_table(pyarrow.table(table, metadata=metadata), root / f"{split}-00000-of-00001.parquet")
    return root


def untrained_model(name, classes=COLOURS, **options):
    options = {"width": 0.25, **options}
    net = plainnet.build(name, len(classes), **options).eval()
    preprocessing = Preprocessing(size=vary(name, net.options).size, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))
    return plainnet.Model(net=net, classes=list(classes), preprocessing=preprocessing)


def read_data(source, **options):
    return read_dataset(locate(source), Reading(**options).reading())


def lpips_parts(net, folder):
    """An untrained backbone, and a file of random linear layers that is laid out as the authors' is."""
    name, channels = {"vgg": ("vgg16", (64, 128, 256, 512, 512)), "alex": ("alexnet", (64, 192, 384, 256, 256))}[net]
    layers = {f"lin{index}.model.1.weight": torch.rand(1, count, 1, 1) for index, count in enumerate(channels)}
    torch.save(layers, file := folder / f"{net}.pth")
    return untrained_model(name, width=1, dense=(1,)), file


def dists_weights(folder):
    torch.save({name: torch.rand(1, 1475, 1, 1) for name in ("alpha", "beta")}, file := folder / "weights.pt")
    return file


def write_keras(path, net, layout="{0}/{0}/{1}:0"):
    """A VGG of the usual keys, as Keras saves one: blue first, and channels last."""
    import h5py

    names = {f"block{name[4]}_conv{name[6]}": conv for name, conv in net.layers(torch.nn.Conv2d).items()}
    names |= dict(zip(("fc1", "fc2", "predictions"), net.layers(torch.nn.Linear).values(), strict=True))
    with h5py.File(path, "w") as file:
        for index, (name, layer) in enumerate(names.items()):
            weight = layer.weight.detach().flip(1) if name == "block1_conv1" else layer.weight.detach()
            weight = weight.unflatten(1, (-1, 7, 7)).permute(0, 2, 3, 1).flatten(1) if name == "fc1" else weight
            file[layout.format(name, "kernel", index)] = weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            bias = file.create_dataset(layout.format(name, "bias", index), data=layer.bias.detach())
            bias.parent.attrs.update({} if name in bias.name else {"name": name})
    return path


def hollow_state(name, **options):
    """A network's state dict in a few bytes: every tensor is one zero, repeated."""
    with torch.device("meta"):
        state = plainnet.build(name, **options).state_dict()
    return {key: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for key, tensor in state.items()}


def link(path, target):
    with suppress(OSError, NotImplementedError):
        Path(path).symlink_to(target)
    if not os.path.islink(path):  # noqa: PTH114
        pytest.skip("symbolic links cannot be made here")


def snapshot(folder):
    """Every file and folder below `folder`, with its content."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def write_dicom(path, pixels, shade="MONOCHROME2", compress=None, **elements):
    pydicom = pytest.importorskip("pydicom", reason="pydicom is not installed")
    record = pydicom.Dataset()
    record.update({"SOPClassUID": pydicom.uid.CTImageStorage, **elements})
    record.set_pixel_data(pixels, shade, 16)
    if compress:
        record.PixelData = pydicom.encaps.encapsulate([bytes(compress(pixels))])
        record.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    path.parent.mkdir(parents=True, exist_ok=True)
    record.save_as(path, enforce_file_format=True)
    return path
