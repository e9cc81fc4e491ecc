"""Writes the same labels in each format."""

import csv
import io
import json

import lmdb


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def lines_of(line):
    return lambda rows: "".join(line(name, label) + "\n" for name, label in rows)


def icdar(name, label):
    return name + ', "' + label.replace("\\", "\\\\").replace('"', '\\"') + '"'


tab = lines_of("{}\t{}".format)
WRITERS = {
    "tab.txt": tab,
    "tab.tsv": tab,
    "header.txt": lambda rows: "image\tlabel\n" + tab(rows),
    "odd-header.txt": lambda rows: "Bild\tInhalt\n" + tab(rows),
    "backslashes.txt": lines_of(lambda name, label: name.replace("/", "\\") + "\t" + label),
    "foreign.txt": lines_of("C:\\Users\\me\\{}\t{}".format),
    "папка 1.txt": lines_of(lambda name, label: f"{name.split('/')[1]}\t{label}"),
    "space.txt": lines_of("{} {}".format),
    "gt.txt": lines_of(icdar),
    "plain.csv": lambda rows: table([("filename", "words"), *rows]),
    "headerless.csv": table,
    "quoted.txt": lambda rows: table(rows, "\t", quoting=csv.QUOTE_ALL),
    "quoted.csv": lambda rows: table([("Image Path", "Text"), *rows], quoting=csv.QUOTE_ALL),
    "spreadsheet.csv": lambda rows: (
        "sep=;\nMy labels;;\n;;\n"
        + table([("Text", "Note", "File"), *((t, "a;b", n) for n, t in rows), ("", "", "")], ";")
    ),
    "header.tsv": lambda rows: table([("image", "label"), *rows], "\t"),
    "swapped.txt": lambda rows: table([("label", "image"), *((t, n) for n, t in rows)], "\t"),
    "doctr.json": lambda rows: json.dumps(dict(rows), indent=1),
    "records.json": lambda rows: json.dumps([{"image": n, "label": t} for n, t in rows]),
    "mmocr.json": lambda rows: json.dumps(
        {"data_list": [{"img_path": n, "instances": [{"text": t}]} for n, t in rows]}
    ),
    "metadata.jsonl": lines_of(
        lambda n, t: json.dumps({"file_name": n, "text": t}, ensure_ascii=False)
    ),
    "manifest.json": lines_of(lambda n, t: json.dumps({"image_filepath": n, "text": t, "w": 3})),
}


def write_lmdb(folder, samples, count):
    folder.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(folder)) as database, database.begin(write=True) as records:
        for number, (image, label) in enumerate(samples, start=1):
            records.put(b"image-%09d" % number, image)
            records.put(b"label-%09d" % number, label.encode())
        if count is not None:
            records.put(b"num-samples", b"%d" % count)
