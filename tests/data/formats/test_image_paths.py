"""The images of a list are found where it says, and never among those of another split."""

import pytest
from support.label_files import saved
from support.label_rows import images_of, with_images
from support.pages import samples

from raytrain_ocr import InputError


def listed(folder, name, *names):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return saved(folder, name, "".join(f"{image}\tword\n" for image in names))


@pytest.mark.parametrize(
    ("file", "name", "image"),
    [
        ("val.txt", "0.png", "train/0.png"),
        ("val.txt", "0.png", "images_train/0.png"),
        ("val.txt", "0", "train/0.png"),
        ("val/labels.txt", "0.png", "0.png"),
        ("val/labels.txt", "images/0.png", "images/0.png"),
        ("val/labels.txt", "0.png", "work/0.png"),
    ],
)
def test_images_in_another_folder_need_the_root(tmp_path, monkeypatch, file, name, image):
    listed(with_images(tmp_path, image, "work/other.png"), file, name)
    monkeypatch.chdir(tmp_path / "work")
    root = str(tmp_path / image).removesuffix(".png").removesuffix(name.removesuffix(".png"))
    with pytest.raises(InputError, match=rf"could be in {root.rstrip('/')}, .* Set data\.root"):
        samples(tmp_path / file)
    assert images_of(tmp_path, file, root=root) == [image]


@pytest.mark.parametrize(
    ("file", "name", "present"),
    [
        ("new/Label.txt", "old/0.png", ["new/0.png"]),
        ("new/Label.txt", "C:\\scans\\old\\img\\0.png", ["new/img/0.png", "new/0.png"]),
        ("val/Label.txt", "val/0.png", ["val/0.png", "0.png"]),
        ("val_gt.txt", "0.png", ["val_images/0.png", "train_images/0.png"]),
        ("labels.txt", "0.png", ["images/0.png"]),
    ],
)
def test_images_beside_the_list_or_named_like_it_are_found(tmp_path, file, name, present):
    listed(with_images(tmp_path, *present), file, name)
    assert images_of(tmp_path, file) == present[:1]


def test_a_path_is_not_shortened_into_that_of_another_image(tmp_path):
    with_images(tmp_path, "0.png", "train/0.png", "val/other.png")
    listed(tmp_path, "a.txt", "/gone/a/0.png", "/gone/b/0.png")
    assert images_of(tmp_path, "a.txt") == [None, None]
    listed(tmp_path, "b.txt", "val/0.png")
    assert images_of(tmp_path, "b.txt", root=str(tmp_path / "train")) == [None]
    with pytest.raises(InputError, match=r"Set data\.root"):
        samples(tmp_path / "b.txt")
