import shutil
import unicodedata

import numpy as np
import pytest

from images import make_image, write_images
from ouidecay_jax.experiments.data.directories import read_directory
from ouidecay_jax.experiments.errors import InputError


def list_contents(root, **options):
    images = read_directory(root, **options)
    return [
        [(label, path.read_bytes()) for label, path in zip(split.labels, split, strict=True)]
        for split in (images.train, images.validation)
    ]


def write_tree(root, directories):
    for directory in directories.split():
        write_images(root, classes=[directory], count=2)
    return root


@pytest.mark.parametrize(
    "splits",
    [
        ("Train", "VAL"),
        ("training", "valid"),
        ("train", "Test"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "ValImages"),
        ("trainset", "devset"),
        ("train2017", "val2017"),
        ("archive/Training Data", "archive/Validation Data"),
    ],
)
def test_a_directory_as_users_keep_it_reads_as_a_clean_one(splits, tmp_path):
    clean = write_images(tmp_path / "clean", ("train", "val"), ("a", "b"), count=4)
    messy = write_images(tmp_path / "my données [1]", splits, ("a b", "café"), count=4)
    accented = messy / splits[1] / "café"
    accented.rename(accented.with_name(unicodedata.normalize("NFD", "café")))
    for image in list(messy.rglob("3.png")):
        image.rename(image.with_suffix(".PNG"))
    for directory in [messy, *(path for path in messy.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
            (directory / name).write_text("not an image")
        (directory / ".ipynb_checkpoints").mkdir()
    shutil.copytree(messy / splits[0], messy / "__MACOSX")
    assert list_contents(messy) == list_contents(clean)


def test_without_a_split_a_fifth_of_each_class_validates(tmp_path):
    images = read_directory(write_images(tmp_path))
    assert np.bincount(images.validation.labels).tolist() == [2, 2]
    assert len({*images.train, *images.validation}) == 20


def test_val_is_preferred_to_test(tmp_path):
    three = write_images(tmp_path / "three", ("train", "val", "test"))
    assert list_contents(three) == list_contents(write_images(tmp_path / "two", ("train", "val")))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("bus car train", "bus car train"),
        ("bus test train", "bus test train"),
        ("beaker test_tube", "beaker test_tube"),
        ("bus/2020 car/2020 train/2020", "bus car train"),
        ("cat/persian cat/siamese dog/pug dog/husky", "cat dog"),
        ("train/bus train/train test/bus test/train", "bus train"),
        ("train/a train/b test", "a b"),
        ("seg_train/a seg_train/b seg_pred", "a b"),
    ],
)
def test_classes_are_told_from_splits(directories, expected, tmp_path):
    assert read_directory(write_tree(tmp_path, directories)).class_names == tuple(expected.split())


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("cat", "needs two"),
        ("val/a val/b test/a test/b", "no train beside it"),
        ("train/a train/b val/a val/fox", "'fox'"),
        ("part1/a part1/b part2/a part2/b", "ambiguous"),
        ("cat/train cat/test dog/train dog/test", "ambiguous"),
        ("train/steam train/diesel bus car", "ambiguous"),
        ("train test", "needs two class directories"),
        ("train/a train/b training/a training/b", "look like the training split"),
    ],
)
def test_an_ambiguous_or_invalid_layout_is_refused(directories, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_directory(write_tree(tmp_path, directories))


def test_an_ambiguous_layout_can_be_declared_to_be_classes(tmp_path):
    root = write_tree(tmp_path, "train/steam train/diesel bus")
    assert read_directory(root, detect_splits=False).class_names == ("bus", "train")


def test_a_class_without_images_is_named(tmp_path, caplog):
    (write_images(tmp_path) / "fox").mkdir()
    assert read_directory(tmp_path).class_names == ("cat", "dog")
    assert "fox is not a class" in caplog.text
    (tmp_path / "fox" / "scan.dcm").write_text("")
    with pytest.raises(InputError, match=r"fox has no image of a supported type.*scan\.dcm"):
        read_directory(tmp_path)


def test_a_run_inside_the_data_is_not_a_class(tmp_path):
    expected = list_contents(write_images(tmp_path))
    (run := tmp_path / "runs" / "first").mkdir(parents=True)
    for name in ("run.json", "history.jsonl"):
        (run / name).touch()
    make_image(0).save(run / "history.png")
    assert list_contents(tmp_path) == expected


@pytest.mark.parametrize(
    "links",
    [
        {"cat/up": ".."},
        {"cat/up": "..", "dog/up": ".."},
        {"cat/self": ".", "dog/above": "../.."},
        {"cat/loop.txt": "loop.txt"},
    ],
)
def test_a_symbolic_link_cycle_adds_no_image(links, tmp_path):
    expected = list_contents(root := write_images(tmp_path / "data"))
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert list_contents(root) == expected


def test_a_linked_class_is_read_once(tmp_path):
    expected = list_contents(root := write_images(tmp_path / "data"))
    (root / "dog").rename(tmp_path / "elsewhere")
    (root / "dog").mkdir()
    for name in ("first", "second"):
        (root / "dog" / name).symlink_to(tmp_path / "elsewhere")
    assert list_contents(root) == expected


@pytest.mark.parametrize("target", ["../dog", "../../val/cat"])
def test_a_link_into_another_class_or_split_is_refused(target, tmp_path):
    (write_images(tmp_path, ("train", "val")) / "train/cat/link").symlink_to(target)
    with pytest.raises(InputError, match="in both"):
        read_directory(tmp_path)


def test_nesting_past_the_limit_is_refused(tmp_path):
    write_images(tmp_path).joinpath("cat", *"d" * 40).mkdir(parents=True)
    with pytest.raises(InputError, match="cat nests directories past the limit of 32"):
        read_directory(tmp_path)
