"""Draws pages, and annotates them in each format."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.data.storage import scan as scanning

SIZE = (600, 400)
TEXTS = ["Total, 9.90", "Gate 42 left"]
BOXES = [(30, 40, 270, 90), (300, 200, 540, 250)]


def printed(text):
    line = Image.new("L", (240, 50), 255)
    ImageDraw.Draw(line).text((12, 4), text, 0, ImageFont.load_default(34))
    return line


def flat_page():
    page = Image.new("L", SIZE, 255)
    for text, box in zip(TEXTS, BOXES, strict=True):
        page.paste(printed(text), box)
    return page


def turned_page(degrees):
    """Returns a page with one line, turned clockwise, and where a point of that line has gone."""
    page = Image.new("L", SIZE, 255)
    page.paste(printed(TEXTS[0]), (180, 175))

    def moved(*points):
        turn = np.exp(1j * np.radians(degrees))
        places = [complex(x - 120, y - 25) * turn + complex(300, 200) for x, y in points]
        return [(float(place.real), float(place.imag)) for place in places]

    return page.rotate(-degrees, Image.BICUBIC, fillcolor=255), moved


def corners(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def joined(points, between=" "):
    return between.join(f"{x},{y}" for x, y in points)


def text_line(name, text, outline, baseline=(), attributes=""):
    return (
        f'<TextLine id="{name}" {attributes}><Coords points="{joined(outline)}"/>'
        f'<Baseline points="{joined(baseline)}"/>'
        f"<TextEquiv><Unicode>{text}</Unicode></TextEquiv></TextLine>\n"
    )


LINES = "".join(text_line(f"l{n}", TEXTS[n], corners(*BOXES[n])) for n in range(2))


def page_xml(lines=LINES, image="p.png", size=SIZE):
    return (
        '<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2013-07-15">\n'
        f'<Page imageFilename="{image}" imageWidth="{size[0]}" imageHeight="{size[1]}">\n'
        f"<TextRegion>{lines}</TextRegion></Page></PcGts>"
    )


def alto(unit="pixel", scale=1, words=None):
    lines = "".join(
        f'<TextLine HPOS="{x * scale}" VPOS="{y * scale}" WIDTH="{240 * scale}" '
        f'HEIGHT="{50 * scale}" BASELINE="{y + 38}">'
        + (words or "".join(f'<String CONTENT="{word}"/>' for word in text.split()))
        + "</TextLine>"
        for text, (x, y, _, _) in zip(TEXTS, BOXES, strict=True)
    )
    return (
        '<alto xmlns="http://www.loc.gov/standards/alto/ns-v2#"><Description>'
        f"<MeasurementUnit>{unit}</MeasurementUnit></Description>"
        '<Tags><OtherTag ID="T" LABEL="Illegible"/></Tags><Layout>'
        f'<Page WIDTH="{600 * scale}" HEIGHT="{400 * scale}">{lines}</Page></Layout></alto>'
    )


def box_rows(layout="{corners},{text}\n"):
    return "".join(
        layout.format(corners=joined(corners(*box), ","), box=box, text=text)
        for text, box in zip(TEXTS, BOXES, strict=True)
    )


def label_txt(name="doc/p.png", boxes=None):
    boxes = boxes or [{"transcription": TEXTS[n], "points": corners(*BOXES[n])} for n in range(2)]
    return f"{name}\t{json.dumps(boxes)}\n"


SHAPES = [{"x": x / 6, "y": y / 4, "width": 40, "height": 12.5} for x, y, _, _ in BOXES]
FLAT = {"annotation_id": 1, "id": 1, "ocr": "/data/upload/3/0a1b2c3d-p.png"}
FLAT |= {"bbox": SHAPES, "label": SHAPES, "transcription": TEXTS}


def annotation(shapes=SHAPES, texts=TEXTS, **marks):
    results = [{"id": f"r{n}", "value": shape} for n, shape in enumerate(shapes)]
    results += [{"id": f"r{n}", "value": {"text": [t]}} for n, t in enumerate(texts)][::-1]
    return {"result": results, **marks}


def full_json(*annotations, url="/data/local-files/?d=doc/p.png"):
    return json.dumps([{"annotations": annotations, "data": {"ocr": url}}])


def as_csv(*records):
    file = io.StringIO()
    rows = [[json.dumps(v) if isinstance(v, list) else v for v in r.values()] for r in records]
    csv.writer(file).writerows([records[0], *rows])
    return file.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(files):
        folder = tmp_path / "all" / "my data" / "doc"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Image.Image):
                content.save(folder / name)
            else:
                data = content if isinstance(content, bytes) else content.encode()
                (folder / name).write_bytes(data)
        return folder

    return write


def samples(path, **settings):
    return list(read_samples(open_source(SourceConfig(path=str(path)), DataConfig(**settings))))


def rows(path, **settings):
    batches = scanning.scan(iter(samples(path, **settings)), keep_images=True)
    return [row for batch in batches for row in batch.to_pylist()]


def crop(row):
    assert row["fault"] is None
    return Image.open(io.BytesIO(row["image"])).convert("L")


def likeness(image, text):
    """The correlation of an image's ink with that of the printed text, whatever their margins."""
    inks = [i.crop(i.point(lambda v: v < 128).getbbox()) for i in (image, printed(text))]
    return np.corrcoef([np.ravel(ink.resize((100, 16), Image.BOX)) for ink in inks])[0, 1]


def assert_both_lines(found):
    assert [row["label"] for row in found] == TEXTS
    assert [crop(row).tobytes() for row in found] == [printed(t).tobytes() for t in TEXTS]


PAGE = flat_page()
LAYOUTS = {
    "eScriptorium": {"p.xml": page_xml(), "p.png": PAGE, "METS.xml": "<mets/>", "p.txt": "a\nb"},
    "Transkribus": {
        "page/p.xml": page_xml(),
        "alto/p.xml": alto(words='<String CONTENT="no"/>'),
        "p.png": PAGE,
        "mets.xml": "<mets/>",
        "metadata.xml": "<m/>",
        "txt/p.txt": "a\nb",
    },
    "OCR-D": {"GT/GT_1.xml": page_xml(image="IMG/I_1.tif"), "IMG/I_1.tif": PAGE, "B/I_1.png": b""},
    "another suffix": {"a.xml": page_xml(image="C:\\scans\\p.jp2"), "p.png": PAGE},
    "another name": {"q.xml": page_xml(), "images/q.png": PAGE},
    "UTF-16": {"p.xml": page_xml().encode("utf-16"), "p.png": PAGE},
    "ALTO": {"p.alto.xml": alto(), "p.png": PAGE},
    "ALTO in mm10": {"xml/a/p.xml": alto("mm10", 2.5), "img/a/p.png": PAGE},
    "SROIE": {"p.txt": box_rows(), "p.png": PAGE, "readme.txt": "Hello"},
    "SROIE's keys": {"box/p.csv": box_rows(), "img/p.png": PAGE, "key/p.txt": '{"total": 1}'},
    "ICDAR 2013": {
        "gt_p.txt": box_rows('{box[0]} {box[1]} {box[2]} {box[3]} "{text}"\n'),
        "p.png": PAGE,
    },
    "ICDAR 2015": {"gt/gt_p.txt": "\ufeff" + box_rows("{corners},{text}\r\n"), "img/p.png": PAGE},
    "a spreadsheet": {
        "p.csv": box_rows().replace(TEXTS[0], f'"{TEXTS[0]}"'),
        "p.png": PAGE,
    },
    "all in quotes": {
        "p.csv": box_rows('"{box[0]}","{box[1]}","{box[2]}","{box[3]}","{text}"\n'),
        "p.png": PAGE,
    },
    "MLT": {"gt/gt_p.txt": box_rows("{corners},Latin,{text}\n"), "img/p.png": PAGE},
    "RCTW": {"p.txt": box_rows('{corners},0,"{text}"\n'), "p.png": PAGE},
    "PPOCRLabel": {
        "Label.txt": label_txt(),
        "Cache.cach": label_txt(),
        "fileState.txt": "p.png\t1",
        "p.png": PAGE,
        "rec_gt.txt": "crop_img/p_crop_0.jpg\tno",
    },
    "JSON": {"e.json": full_json(annotation()), "p.png": PAGE},
    "JSON-MIN": {"e.json": json.dumps([FLAT]), "images/p.png": PAGE},
    "CSV": {"e.csv": "Our export\n" + as_csv(FLAT), "media/upload/3/0a1b2c3d-p.png": PAGE},
}
