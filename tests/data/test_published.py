"""Data laid out as public sets are. Each is read rightly, or refused with the flag that settles it."""

import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image
from samples import REAL_DATA, link, make_images, needs_real_data, png, write_folders

import plainnet
from plainnet import PlainnetError

ROWS = range(24)
IMAGES, _ = make_images(len(ROWS) + 12, side=16)
TWO = {"classes": {"a": 12, "b": 12}, "splits": {}}
HALVES = {"classes": {"a": 12, "b": 12}, "splits": {"train": 12, "test": 12}}


def ab(row):
    return "ab"[row % 2]


def half(row, first="train", second="test"):
    return second if row >= 12 else first


def lines(header, line, rows=ROWS):
    return "\n".join([*filter(None, [header]), *map(line, rows)]) + "\n"


def lay_out(path, **files):
    """`path` gives each image's place. Other files are named with `__` for a slash and `_` for the last dot."""
    for row in ROWS:
        put(path(row), png(IMAGES[row]))
    for name, content in files.items():
        put(".".join(name.replace("__", "/").rsplit("_", 1)), content)


def put(name, content):
    (file := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def facts(data="data", **options):
    found = plainnet.inspect(data, quiet=True, **options)
    return found | {"kinds": {finding["kind"]: finding["count"] for finding in found["findings"]}}


def flat(row):
    return f"images/p{row}.png"


UNLABELLED = {f"test_images__t{row}_png": png(IMAGES[24 + row]) for row in range(3)}
READ = {
    "ids without a suffix": (
        lambda row: f"train_images/p{row}.png",
        UNLABELLED
        | {"train_csv": lines("id_code,diagnosis", lambda row: f"p{row},{ab(row)}")}
        | {"sample_submission_csv": lines("id_code,diagnosis", lambda row: f"t{row},a", range(3))},
        TWO | {"kinds": {"unlabelled": 3}},
    ),
    "shards and lesions": (
        lambda row: f"images_part_{1 + row // 12}/p{row}.png",
        {
            "meta_csv": lines(
                "lesion_id,image_id,dx,sex", lambda row: f"L{row // 2},p{row},{ab(row // 2)},{'mf'[row % 2]}"
            )
        },
        TWO | {"groups": 12},
    ),
    "one-hot": (
        flat,
        {"train_csv": lines("id,a,b,c", lambda row: f"p{row}," + ",".join(str(int(row % 3 == k)) for k in range(3)))},
        {"task": "classes", "classes": {"a": 8, "b": 8, "c": 8}},
    ),
    "marks": (
        flat,
        {"train_csv": lines("id,a,b,c", lambda row: f"p{row},{row % 2},{row // 12},1")},
        {"task": "multilabel", "classes": {"a": 12, "b": 12, "c": 24}},
    ),
    "tags with bars": (
        flat,
        {"t_csv": lines("file,Finding Labels", lambda row: f"p{row}.png,{['a', 'a|b'][row % 2]}")},
        {"task": "multilabel", "classes": {"a": 24, "b": 12}},
    ),
    "measurements": (flat, {"t_csv": lines("path,target", lambda row: f"p{row},{1.5 * row}")}, {"task": "regression"}),
    "names that only share a word": (
        flat,
        {"t_csv": lines("path,label", lambda row: f"p{row},{['tumor', 'no tumor', 'big tumor'][row % 3]}")},
        {"task": "classes", "images": 24},
    ),
    "a list for each split": (
        flat,
        {
            f"{half(rows[0])}_txt": lines("", lambda row: f"{flat(row)} {ab(row)}", rows)
            for rows in (ROWS[:12], ROWS[12:])
        },
        HALVES,
    ),
    "lists of paths alone": (
        lambda row: f"images/{ab(row)}/p{row}.png",
        {
            f"meta__{half(rows[0])}_txt": lines("", lambda row: f"{ab(row)}/p{row}", rows)
            for rows in (ROWS[:12], ROWS[12:])
        },
        HALVES,
    ),
    "is_valid": (
        flat,
        {"t_csv": lines("path,label,is_valid", lambda row: f"{flat(row)},{ab(row)},{row >= 12}")},
        {"splits": {"train": 12, "validation": 12}},
    ),
    "Hugging Face's CSV": (
        lambda row: f"{half(row)}/{row % 12}.png",
        {
            f"{s}__metadata_csv": lines("file_name,label", lambda r: f"{r}.png,{ab(r)}", range(12))
            for s in ("train", "test")
        },
        HALVES,
    ),
    "Hugging Face's JSON Lines": (
        flat,
        {"metadata_jsonl": lines("", lambda row: json.dumps({"file_name": flat(row), "label": ab(row)}))},
        TWO,
    ),
    "Roboflow's augmented copies": (
        lambda row: f"{ab(row // 2)}/p{row // 2}_jpg.rf.{row:032x}.png",
        {},
        TWO | {"groups": 12},
    ),
    "Tiny ImageNet": (
        lambda row: half(row, f"train/{ab(row)}/images/", "val/images/") + f"p{row}.png",
        {"val__val_annotations_txt": lines("", lambda row: f"p{row}.png\t{ab(row)}\t{row % 5}\t{row % 7}", ROWS[12:])}
        | {"train__a__boxes_txt": lines("", lambda row: f"p{row}.png\t{row % 5}\t{row % 7}", ROWS[:12:2])}
        | {"test__images__t_png": png(IMAGES[24])},
        TWO | {"splits": {"train": 12, "validation": 12}, "kinds": {"unlabelled": 1}},
    ),
    "training_set": (lambda row: f"{half(row, 'training')}_set/{ab(row)}/{row}.png", {}, HALVES),
    "doubled splits": (lambda row: f"seg_{half(row)}/seg_{half(row)}/{ab(row)}/{row}.png", {}, HALVES),
    "splits inside the classes": (lambda row: f"{ab(row)}/{half(row)}/{row}.png", {}, HALVES),
    "a class called train": (
        lambda row: f"{['bus', 'train', '.22'][row % 3]}/{row}.png",
        {},
        {"classes": {".22": 8, "bus": 8, "train": 8}, "splits": {}},
    ),
    "subjects in subfolders": (lambda row: f"{ab(row // 3)}/patient{row // 3}/{row}.png", {}, TWO | {"groups": 8}),
    "subjects in names": (lambda row: f"{ab(row // 3)}/person{row // 3}_scan_{row}.png", {}, TWO | {"groups": 8}),
    "subjects in a table beside class folders": (
        lambda row: f"{ab(row // 4)}/{row}.png",
        {"t_csv": lines("path,label,patient_id", lambda row: f"{ab(row // 4)}/{row}.png,{ab(row // 4)},g{row // 4}")},
        TWO | {"groups": 6},
    ),
    "two signals and an arm": (
        flat,
        {
            "t_csv": lines(
                "id,label,group,patient,slide_id",
                lambda r: f"p{r},{ab(r)},{half(r, 1, 2)},{r // 2},{(r + 1) // 3 * (r < 12) + r * (r >= 12)}",
            )
        },
        {"groups": 9, "grouped_by": ["patient", "slideid"], "kinds": {"possible group": 0}},
    ),
    "spellings": (
        flat,
        {
            "t_csv": lines(
                "path,label", lambda row: f"p{row},{['Ill', 'ill ', '1', '1.0', 'A', 'a', 'NA', 'ill'][row % 8]}"
            )
        },
        {"classes": {"1": 6, "A": 3, "a": 3, "ill": 9}, "kinds": {"unlabelled": 3}},
    ),
    "an archive and a hidden folder": (
        lambda row: f"{ab(row)}/{row}.png",
        {"c_zip": b"PK", ".old__0_png": png(IMAGES[24])},
        TWO | {"kinds": {"left out": 1}},
    ),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_without_a_flag(name):
    path, files, expected = READ[name]
    lay_out(path, **files)
    found = facts()
    assert {key: found[key] for key in expected} == expected


ASKED = {
    "two label columns": (
        flat,
        {
            "t_csv": lines(
                "image,patient_id,diagnosis,target", lambda row: f"p{row},{row // 2},{'xyz'[row % 3]},{ab(row)}"
            )
        },
        "3 'diagnosis' .x, y, z.; 4 'target'.*--label",
        {"label": "target"},
    ),
    "no header": (
        flat,
        {"t_txt": lines("", lambda row: f"{flat(row)}  {ab(row)}   {row % 3}")},
        "--label",
        {"label": 2},
    ),
    "tags with spaces": (
        flat,
        {"t_csv": lines("image,labels", lambda row: f"p{row},{['a', 'b', 'a b', 'b a'][row % 4]}")},
        "--task multilabel",
        {"task": "multilabel"},
    ),
    "labels in names": (
        lambda row: f"train/{ab(row)}.{row}.png",
        {"test1__1_png": png(IMAGES[24])},
        "--label-pattern .* gives: a, b",
        {"label_pattern": r"(\w+)\."},
    ),
    "folders that disagree": (
        lambda row: f"{ab(row)}/{row}.png",
        {"t_csv": lines("path,label", lambda row: f"{ab(row)}/{row}.png,{ab(row * (row > 1))}")},
        "disagree.*--label folder",
        {"label": "folder"},
    ),
    "two levels that could be classes": (
        lambda row: f"{half(row, 'north', 'south')}/{ab(row)}/{row}.png",
        {},
        "north, south or, inside each of those, a, b.*--label-pattern",
        {"label_pattern": "([^/]+)/[^/]+$"},
    ),
    "two folders that a name fits": (
        lambda row: f"large/p{row}.png",
        {"t_csv": lines("id,label", lambda row: f"p{row},{ab(row)}"), "small__p3_png": png(IMAGES[24])},
        "--images",
        {"images": "data/large"},
    ),
}


@pytest.mark.parametrize("name", ASKED)
def test_it_is_refused_with_the_flag_that_settles_it(name):
    path, files, message, flag = ASKED[name]
    lay_out(path, **files)
    with pytest.raises(PlainnetError, match=message):
        facts()
    found = facts(**flag)
    assert (list(found["classes"]), found["images"]) == (["a", "b"], 24)


@pytest.mark.parametrize("number", ['"1,{:03}.5"', '"1,{:03}"', "1 {:03}"])
def test_numbers_with_thousands_are_not_taken_for_classes(number):
    lay_out(flat, t_csv=lines("id,score", lambda row: f"p{row},{number.format(row)}"))
    with pytest.raises(PlainnetError, match="look like numbers"):
        facts()


def test_a_first_row_without_its_file_is_not_the_header():
    lay_out(flat, t_csv="id,score\ngone,0.25\n" + lines("", lambda row: f"p{row},{row}.5"))
    assert (list(facts()["values"]), facts()["kinds"]) == (["score"], {"unreadable": 1})


def test_shards_are_never_classes():
    lay_out(lambda row: f"images_part_{row % 2}/{row}.png")
    with pytest.raises(PlainnetError, match="not in a class folder"):
        facts()


def test_a_missing_file_is_not_taken_for_its_namesake():
    lay_out(
        lambda row: f"deep/{ab(row)}/{row // 2}.png", t_csv=lines("id,label", lambda r: f"{ab(r)}/{r // 2},{ab(r)}")
    )
    Path("data/deep/a/0.png").unlink()
    assert facts("data/t.csv")["classes"] == {"a": 11, "b": 12}


def test_a_workbook_with_a_sheet_for_each_split():
    openpyxl = pytest.importorskip("openpyxl", reason="openpyxl is not installed")
    lay_out(lambda row: f"images/{row:03}.png")
    book = openpyxl.Workbook()
    for rows in (ROWS[:12], ROWS[12:]):
        sheet = book.create_sheet(half(rows[0]))
        for cells in (["Our study"], [], ["Image", "Grade"], *([row, ab(row)] for row in rows)):
            sheet.append(cells)
    book.save("data/grades.xlsx")
    assert facts().items() >= HALVES.items() <= facts("data/grades.xlsx").items()


def test_a_merged_cell_counts_for_each_of_its_rows():
    openpyxl = pytest.importorskip("openpyxl", reason="openpyxl is not installed")
    lay_out(flat)
    book = openpyxl.Workbook()
    for cells in ([], ["", "file", "patient", "label"], *(["", flat(row), row // 3, ab(row // 3)] for row in ROWS)):
        book.active.append(cells)
    for top in range(3, 27, 3):
        book.active.merge_cells(f"C{top}:C{top + 2}")
        book.active.merge_cells(f"D{top}:D{top + 2}")
    book.save("data/study.xlsx")
    assert facts().items() >= (TWO | {"groups": 8}).items()


def test_tags_as_pandas_prints_a_list():
    tags = ["['a']", "\"['a', 'b c']\"", "['b c']", "[]"]
    lay_out(flat, train_csv=lines("id,genre", lambda row: f"p{row},{tags[row % 4]}"))
    assert facts().items() >= {"task": "multilabel", "classes": {"a": 12, "b c": 12}, "images": 24}.items()


def test_a_row_with_no_mark_has_no_tags_and_is_kept():
    lay_out(flat, train_csv=lines("id,a,b,c", lambda row: f"p{row},{row % 2},{row // 2 % 2},{int(row == 1)}"))
    assert facts().items() >= {"task": "multilabel", "classes": {"a": 12, "b": 12, "c": 1}, "images": 24}.items()


def test_a_slip_that_lists_an_image_for_both_splits_holds_it_out():
    for row, image in enumerate(make_images(220, side=16)[0]):
        put(flat(row), png(image))
    put("train.csv", lines("id,label", lambda row: f"p{row},{ab(row)}", range(111)))
    put("test.csv", lines("id,label", lambda row: f"p{row},{ab(row)}", range(110, 220)))
    assert facts()["splits"] == {"train": 110, "test": 110}
    put("train.csv", lines("id,label", lambda row: f"p{row},{ab(row)}", range(150)))
    with pytest.raises(PlainnetError, match="again, with the split"):
        facts()


def test_masks_are_known_by_their_look_whatever_their_ending():
    lay_out(lambda row: f"{ab(row)}/p{row}.png")
    for row in ROWS:
        put(f"{ab(row)}/p{row}-map.png", png((IMAGES[row][..., :1].repeat(3, -1) > 128).astype("uint8") * 255))
    assert facts().items() >= (TWO | {"kinds": {"left out": 24}}).items()


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("name", ["leaves-{}.parquet", "default/{}/0000.parquet", "data/{}-00000-of-00001.parquet"])
def test_parquet_as_hugging_face_names_it(name, held):
    kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    for rows in (ROWS[:12], ROWS[12:]):
        files = [Path(f"{row}.png").resolve() for row in rows]
        for row, file in zip(rows, files, strict=True):
            file.write_bytes(png(IMAGES[row]))
        images = pyarrow.array(
            [{"bytes": file.read_bytes() if held else None, "path": str(file)} for file in files], kind
        )
        put(shard := name.format(half(rows[0])), b"")
        pyarrow.parquet.write_table(
            pyarrow.table({"image": images, "labels": list(map(ab, rows))}), Path("data", shard)
        )
    assert facts().items() >= HALVES.items()


@pytest.mark.parametrize("mask", ["{label}/{row}_mask.png", "{label}/{row}.bmp", "{label}/masks/{row}.png"])
def test_masks_are_left_out_and_counted(mask):
    lay_out(lambda row: f"{ab(row)}/{row}.png")
    for row in ROWS:
        put(name := mask.format(label=ab(row), row=row), b"")
        Image.fromarray(IMAGES[row, ..., 0] > 100).save(Path("data", name))
    assert facts().items() >= (TWO | {"kinds": {"left out": 24}}).items()


def test_photos_of_masks_are_a_class():
    lay_out(lambda row: f"{['mask', 'no_mask'][row % 2]}/{row // 2}.png")
    assert facts()["classes"] == {"mask": 12, "no_mask": 12}


def test_our_own_outputs_are_not_data(command, monkeypatch):
    write_folders(Path("data"), *make_images(12))
    monkeypatch.chdir("data")
    for line in (
        "train . --epochs 1 --width 0.125 --out run",
        "predict run . --out guesses.csv",
        "explain run red/000.png",
    ):
        assert command(*line.split())[0] == 0
    assert command("explain", "run", "red/000.png", "--out", "red/evidence.png")[0] == 0
    assert facts(".")["classes"] == {"blue": 4, "green": 4, "red": 4}


def test_links_in_a_tar_are_followed():
    lay_out(lambda row: f"{ab(row)}/{row}.png" if row < 12 else f".cache/{ab(row)}/{row}.png")
    link("data/a/12.png", "../.cache/a/12.png")
    link("data/b/more", "../.cache/b")
    link("data/b/lost.png", "nowhere")
    with tarfile.open("data.tar", "w") as archive:
        archive.add("data")
    assert facts("data.tar")["classes"] == facts()["classes"] == {"a": 7, "b": 12}
    assert facts("data.tar")["kinds"]["unreadable"] == 1


def test_names_in_a_zip_that_does_not_say_it_is_utf8():
    with zipfile.ZipFile("data.zip", "w") as archive:
        for row in ROWS:
            archive.writestr(f"{['chXXne', 'YYY'][row % 2]}/{row}.png", png(IMAGES[row]))
    content = Path("data.zip").read_bytes().replace(b"chXXne", "chêne".encode()).replace(b"YYY/", "猫/".encode())
    Path("data.zip").write_bytes(content)
    assert list(facts("data.zip")["classes"]) == ["chêne", "猫"]


def test_a_run_remembers_how_it_read(command):
    lay_out(flat, t_txt=lines("", lambda row: f"{flat(row)} {row % 5} {'rgb'[row % 3]}"))
    assert command("train", "data", "--label", 3, "--epochs", 1, "--width", 0.125, "--out", "run")[0] == 0
    assert plainnet.evaluate("run", "data")["images"] == 5
    assert command("features", "run", "data", "--layer", "pool5", "--out", "maps")[0] == 0
    rows = [line.split(",") for line in Path("maps/labels.csv").read_text().splitlines()[1:]]
    assert [row[0] for row in rows] == Path("maps/paths.txt").read_text().splitlines()
    assert len(rows) == 24 and all(label == "rgb"[int(Path(path).stem[1:]) % 3] for path, label, *_ in rows)


@needs_real_data
def test_the_real_sets():
    assert facts(REAL_DATA / "tiles")["grouped_by"] == ["folder"]
    assert facts(REAL_DATA / "tiles-with-masks")["images"] == 30
    assert facts(REAL_DATA / "solar-cells", label=2).items() >= {"task": "classes", "images": 656}.items()
