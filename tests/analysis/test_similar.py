import json
from pathlib import Path

import numpy as np
from PIL import Image

import plainnet


def test_the_nearest_are_those_of_the_last_hidden_layer(trained, photos, command, monkeypatch):
    monkeypatch.setattr("plainnet.model.infer._MOST_IMAGES_PER_BATCH", 7)
    files = sorted(photos.glob("*/*.png"))
    features = trained.features(files, "avgpool")["avgpool"].reshape(60, -1)
    gaps = np.linalg.norm(features - features[0], axis=1)
    asked = ["similar", trained.run, files[0], "--among", photos, "--top", 4, "--out", "near.png", "--json"]
    found = json.loads(command(*asked)[1])["nearest"]
    assert [each["path"] for each in found] == [str(files[row]) for row in gaps.argsort()[1:5]]
    np.testing.assert_allclose([each["distance"] for each in found], np.sort(gaps)[1:5], rtol=1e-3)
    with Image.open("near.png") as picture:
        assert 5 < picture.width / picture.height < 5.3
    assert command(*asked)[0] == 0  # its own picture may be replaced


def test_arrays_are_found_by_their_index(trained, photos):
    images = [plainnet.read_image(file) for file in sorted(photos.glob("*/00*.png"))]
    results = plainnet.similar(trained, images[2:4], images, top=99)
    assert [(each["nearest"][0]["index"], len(each["nearest"])) for each in results] == [(2, 10), (3, 10)]


def test_explain_lays_its_pictures_out_as_the_folder_is(trained, photos, command):
    code, out, _ = command("explain", trained.run, photos / "red" / "000.png", photos / "blue", "--json")
    assert code == 0 and len(out.splitlines()) == len(list(Path("gradcam").rglob("*.png"))) == 21
    assert Path("gradcam/red/000.png.gradcam.png").exists()
