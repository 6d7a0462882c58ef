import numpy as np
import pytest
import torch
from PIL import Image
from samples import make_images, write_folders
from torch.nn import functional as F

import plainnet
from plainnet.analysis.protocols import PROTOCOLS, choose_scales, papers_scales, run_protocol
from plainnet.data.known import imagenet_classes
from plainnet.data.preprocessing import Preprocessing
from plainnet.options import Runtime

PHOTO = np.random.default_rng(0).integers(0, 256, (80, 136, 3), dtype=np.uint8)


@pytest.fixture
def model():
    net = plainnet.build("vgg11_cifar", classes=4, size=64, width=0.125, batch_norm=False, dense=[16]).eval()
    net.head().weight.data *= 10
    preprocessing = Preprocessing(size=64, scales=(80, 80), mean=(0.5,) * 3, std=(0.25,) * 3)
    return plainnet.Model(net=net, classes=list("abcd"), preprocessing=preprocessing)


def run(model, protocol, scales=None, images=(PHOTO,)):
    batches = run_protocol(model, images, protocol, choose_scales(model, protocol, scales), Runtime())
    return torch.cat([batch.outputs for batch in batches])


def by_hand(model, crops):
    """The mean softmax of these crops and their mirror images."""
    pixels = torch.from_numpy(np.stack([*crops, *(crop[:, ::-1] for crop in crops)]))
    return model.net(model.inputs(pixels)).softmax(1).mean(0, keepdim=True)


def crops_at(image, corners):
    return [image[top : top + 64, left : left + 64] for top, left in corners]


def test_centre_flip_and_ten_crop(model):
    centre = torch.from_numpy(PHOTO[None, 8:72, 36:100])
    torch.testing.assert_close(run(model, "center"), model.net(model.inputs(centre)).softmax(1))
    torch.testing.assert_close(run(model, "flip"), by_hand(model, crops_at(PHOTO, [(8, 36)])))
    ten = crops_at(PHOTO, [(8, 36), (0, 28), (0, 44), (16, 28), (16, 44)])
    torch.testing.assert_close(run(model, "ten-crop"), by_hand(model, ten))


def test_multi_crop_is_150_crops_over_three_scales(model):
    crops = []
    for scale in (71, 80, 89):
        image = np.asarray(Image.fromarray(PHOTO).resize((136 * scale // 80, scale), Image.Resampling.BILINEAR))
        tops, lefts = ([round(step * (side - 64) / 4) for step in range(5)] for side in image.shape[:2])
        crops += crops_at(image, [(top, left) for top in tops for left in lefts])
    assert 2 * len(crops) == 150
    torch.testing.assert_close(run(model, "multi-crop"), by_hand(model, crops))


def test_crops_that_coincide_keep_their_weight(model):
    strip = PHOTO[:64, :66]
    crops = crops_at(strip, [(0, left) for left in (0, 0, 1, 2, 2)])
    torch.testing.assert_close(run(model, "multi-crop", [64], [strip]), by_hand(model, crops))


def test_dense_is_the_dense_layers_as_convolutions():
    net = plainnet.build("alexnet_cifar", classes=4, width=0.25, dense=[16]).eval()
    preprocessing = Preprocessing(size=32, scales=(80, 80))
    model = plainnet.Model(net=net, classes=list("abcd"), preprocessing=preprocessing)
    maps = net.features(model.inputs(torch.from_numpy(np.stack([PHOTO, PHOTO[:, ::-1]]))))
    fc6 = net.layer("fc6")
    fc7 = net.layer("fc7")
    hidden = F.conv2d(maps, fc6.weight.view(16, -1, 4, 4), fc6.bias).relu()
    expected = F.conv2d(hidden, fc7.weight[..., None, None], fc7.bias).mean((2, 3)).softmax(1).mean(0, keepdim=True)
    torch.testing.assert_close(run(model, "dense"), expected)


def test_scales_average_their_probabilities_and_images_keep_their_rows(model):
    images = [PHOTO, PHOTO.transpose(1, 0, 2), 255 - PHOTO]
    singly = [[run(model, "dense", [scale], [image])[0] for scale in (64, 100)] for image in images]
    torch.testing.assert_close(run(model, "dense", [64, 100], images), torch.stack([(a + b) / 2 for a, b in singly]))


def test_the_papers_scales():
    assert papers_scales(Preprocessing(size=224, scales=(256, 256))) == (224, 256, 288)
    assert papers_scales(Preprocessing(size=224, scales=(256, 512))) == (256, 384, 512)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_suits_a_small_stretched_model(trained, photos, protocol):
    assert plainnet.evaluate(trained, photos, split="val", protocol=protocol)["top1"] == 1.0


def test_an_ensemble_averages_probabilities_by_class_name(trained, tmp_path):
    data = write_folders(tmp_path, *make_images(9, seed=4))
    reversed_model = plainnet.load(trained.run)
    timid_liar = plainnet.load(trained.run)
    reversed_model.classes.reverse()
    head = reversed_model.net.head()
    head.weight.data = head.weight.data.flip(0)
    timid_liar.net.head().weight.data *= -0.1
    assert plainnet.evaluate(timid_liar, data)["top1"] == 0
    assert plainnet.evaluate([timid_liar, timid_liar, reversed_model], data)["top1"] == 1
    reversed_model.classes[0] = "teal"
    with pytest.raises(plainnet.PlainnetError, match="class 'teal'"):
        plainnet.evaluate([trained, reversed_model], data)


def test_labels_match_by_wnid_and_another_order_is_warned_of(trained, tmp_path, capsys):
    model = plainnet.load(trained.run)
    wnids = list(imagenet_classes())[:3]
    model.wnids = wnids[::-1]  # its classes are blue, green, red
    images, labels = make_images(30, seed=4)
    assert plainnet.evaluate(model, write_folders(tmp_path / "right", images, labels, wnids))["top1"] == 1
    assert "chance" not in capsys.readouterr().err
    plainnet.evaluate(model, write_folders(tmp_path / "wrong", images, labels, wnids[::-1]), quiet=True)
    assert "no better than chance" in capsys.readouterr().err
    with pytest.raises(plainnet.PlainnetError, match=r"class '0'.*by wnid"):
        plainnet.evaluate(model, write_folders(tmp_path / "numbers", images, labels, "012"))
