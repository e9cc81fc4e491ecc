"""Data as people save it is read rightly, or refused with advice that works."""

import json

import pytest
from support import draw
from support.command_line import run
from support.markup import alto_of, hocr
from support.pages import BOXES, PAGE, samples
from support.sources import MODEL, predicted

from raytrain_ocr import InputError

LINE = draw("ab")


def refusal(*arguments):
    return " ".join(run(*arguments, status=2).stderr.split())


def test_a_page_in_a_subfolder_of_another_name_needs_the_root(write):
    folder = write({"p.xml": alto_of("p.png", 1), "masks/p.png": PAGE})
    with pytest.raises(InputError, match=r"could be .*masks/p\.png\. Set data\.root"):
        samples(folder)
    assert samples(folder, root=str(folder / "masks"))[0].image.exists()


@pytest.mark.parametrize(
    ("software", "confidence", "model"),
    [("tesseract 5", "0.96", "tesseract 5"), ("tesseract 5", "1.0", None), ("editor", "0.9", None)],
)
def test_what_tesseract_wrote_as_alto_is_a_models_label(write, software, confidence, model):
    page = alto_of("p.png", 0, software).replace("<String ", f'<String WC="{confidence}" ')
    assert {s.labelled_by for s in samples(write({"p.xml": page, "p.png": PAGE}))} == {model}


def test_a_corrected_line_is_a_persons_though_tesseract_found_it(write, tmp_path):
    folder = write({"p.xml": alto_of("p.png", 0, "tesseract 5"), "p.png": PAGE})
    run("predict", MODEL, folder, "--alto", tmp_path / "out")
    written = tmp_path / "out/p.xml"
    written.write_text(written.read_text().replace('CONTENT="', 'CONTENT="x'))
    assert {sample.labelled_by for sample in samples(written)} == {None}


def test_hocr_beside_alto_is_named(write):
    folder = write({"p.xml": alto_of("p.png", 1), "p.png": PAGE, "q.hocr": hocr(), "q.png": PAGE})
    assert "q.hocr" in predicted(folder)[1]


def test_pages_in_another_encoding_are_not_read_as_lines(write):
    shape = {"transcription": "é", "points": [[30, 20], [300, 20], [300, 60], [30, 60]]}
    text = f"p.png\t{json.dumps([shape], ensure_ascii=False)}\n"
    folder = write({"Label.txt": text.encode("cp1252"), "p.png": PAGE})
    assert [line["image"] for line in predicted(folder, "data.encoding=cp1252")[0]] == ["p.png#1"]


def test_a_few_classes_in_labelme_are_no_text(write):
    shape = {"points": [BOXES[0][:2], BOXES[0][2:]], "shape_type": "rectangle"}
    shapes = [shape | {"label": label} for label in ["text", "title"] * 10]
    folder = write({"p.json": json.dumps({"shapes": shapes}), "p.png": PAGE})
    assert "data.columns=[imagePath, label]" in refusal("data", "check", folder)
    assert len(predicted(folder)[0]) == 20
    assert samples(folder, columns=["imagePath", "label"])[1].label == "title"


def test_a_table_with_the_columns_of_alto_is_cut(write):
    folder = write({"t.csv": "image,HPOS,VPOS,WIDTH,HEIGHT,text\np.png,30,20,200,40,ab\n"})
    assert samples(folder)[0].region.outline[::2] == ((30, 20), (230, 60))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,startX,startY,endX,endY,text", "p.png,30,20,230,60,ab"),
        ("image,ulx,uly,lrx,lry,text", "p.png,30,20,230,60,ab"),
        ("text,x0,x1,top,bottom", "ab,30,230,20,60"),
        ("x,y,w,h,angle,text", "30,20,200,40,90,ab"),
        ("bbox,text", '"[30, 20, 230, 60]",ab'),
    ],
)
def test_boxes_of_an_unknown_form_are_named(write, header, row):
    folder = write({"p.csv": f"{header}\n{row}\n{row}\n", "p.png": PAGE})
    with pytest.raises(InputError, match=r"has boxes in .* left,top,right,bottom"):
        samples(folder / "p.csv")


def test_boxes_in_fractions_of_the_page_are_named(write):
    folder = write({"p.csv": "x,y,w,h,text\n0.1,0.1,0.5,0.1,ab\n", "p.png": PAGE})
    assert "fractions of the page" in run("data", "check", folder, status=2).stdout


def test_label_files_in_subfolders_are_named_in_place_of_the_images_names(write):
    files = {"labels.txt": "0.png\tab\n", "0.png": LINE}
    folder = write({f"{split}/{n}": files[n] for split in ("train", "val") for n in files})
    said = refusal("data", "check", folder)
    assert "Give one, such as train/labels.txt, val/labels.txt." in said
    assert "data.format=names" not in said


@pytest.mark.parametrize(
    "table",
    [
        "id,filename\n7,a.png\n",
        "Scans\nid;file;date\n7;a.png;2020\n",
        "image\tid\na.png\t7\n",
        "text,image\nab,a.png\n",
    ],
)
def test_predict_takes_the_image_column_of_a_table(write, table):
    folder = write({"t.csv": table, "a.png": LINE})
    assert [line["image"] for line in predicted(folder / "t.csv")[0]] == ["a.png"]


def test_a_list_without_labels_says_so(write):
    folder = write({"list.txt": "my scan.png\nb.png\n", "my scan.png": LINE, "b.png": LINE})
    assert "lists images, but no labels" in refusal("eval", MODEL, folder / "list.txt")


@pytest.mark.parametrize("key", ["data.root=other", "data.columns=[a, b]"])
def test_predict_refuses_the_keys_of_a_list_for_plain_images(write, key):
    folder = write({"lines/a.png": LINE, "list.txt": "a.png\n"})
    for place in ("lines", "lines/a.png"):
        assert f"uses {key.partition('=')[0]} only" in refusal(
            "predict", MODEL, folder / place, key
        )
    lines, _ = predicted(folder / "lines", folder / "list.txt", f"data.root={folder / 'lines'}")
    assert len(lines) == 2


def test_the_folder_of_a_job_has_no_unread_files(write, tmp_path):
    run("predict", MODEL, write({"a.png": LINE}) / "a.png", "--out", tmp_path / "job")
    assert "not read" not in run("data", "check", tmp_path / "job").stderr
