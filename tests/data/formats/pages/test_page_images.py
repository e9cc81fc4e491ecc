"""The image of a page is found near its annotations, and never taken from another document."""

import pytest
from support.markup import alto_of
from support.pages import PAGE, assert_both_lines, box_rows, page_xml, rows, samples

from raytrain_ocr import InputError


def test_a_page_in_a_subfolder_of_another_name_needs_the_root(write):
    folder = write({"p.xml": alto_of("p.png", 1), "masks/p.png": PAGE})
    with pytest.raises(InputError, match=r"could be .*masks/p\.png\. Set data\.root"):
        samples(folder)
    assert samples(folder, root=str(folder / "masks"))[0].image.exists()


def test_the_root_settles_which_folder_has_the_pages(write):
    folder = write({"gt/gt_p.txt": box_rows(), "train/p.png": PAGE, "test/p.png": PAGE.rotate(9)})
    with pytest.raises(InputError, match=r"test/p.png or .*train/p.png. Set data.root"):
        rows(folder / "gt")
    assert_both_lines(rows(folder / "gt", root=str(folder / "train")))


@pytest.mark.parametrize(
    ("annotations", "other", "own"),
    [("val_gt", "train_images", "val_scans"), ("val/gt", "train/gt", "val/JPEGImages")],
)
def test_a_page_is_not_taken_from_a_folder_of_another_name(write, annotations, other, own):
    folder = write({f"{annotations}/p.xml": page_xml(), f"{other}/p.png": PAGE.rotate(9)})
    with pytest.raises(InputError, match=f"could be .*{other}/p.png. Set data.root"):
        rows(folder / annotations)
    assert_both_lines(rows(write({f"{own}/p.png": PAGE}) / annotations))


def test_a_missing_page_is_not_taken_from_another_document(write):
    folder = write({"a/p.xml": page_xml(), "b/p.xml": page_xml(), "b/p.png": PAGE})
    assert [(row["name"], row["line"], "missing" in str(row["fault"])) for row in rows(folder)] == [
        ("a/p.png#l0", 3, True), ("a/p.png#l1", 4, True),
        ("b/p.png#l0", 3, False), ("b/p.png#l1", 4, False),
    ]  # fmt: skip


def test_two_versions_of_a_page_are_refused(write):
    with pytest.raises(InputError, match="both annotate"):
        samples(write({"v1/p.xml": page_xml(), "v2/p.xml": page_xml(), "p.png": PAGE}))
