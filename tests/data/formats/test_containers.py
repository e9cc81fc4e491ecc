"""Parquet and LMDB files give their samples, or say how they are broken."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.label_files import write_lmdb
from support.label_rows import CLEAN, IMAGES, LABELS, read_back

from raytrain_ocr import InputError


@pytest.mark.parametrize("wrap", [bytes, lambda image: {"bytes": image, "path": None}])
def test_parquet(tmp_path, wrap):
    pq.write_table(
        pa.table({"text": LABELS, "image": list(map(wrap, IMAGES))}), tmp_path / "a.parquet"
    )
    assert read_back(tmp_path / "a.parquet") == read_back(tmp_path) == CLEAN


def test_lmdbs_in_and_below_a_folder(tmp_path):
    write_lmdb(tmp_path / "a", CLEAN[:4], 4)
    write_lmdb(tmp_path / "b/c", CLEAN[4:], 6)
    assert read_back(tmp_path) == CLEAN
    assert read_back(tmp_path / "a") == CLEAN[:4]


@pytest.mark.parametrize(
    ("held", "count", "size", "message"),
    [
        (0, 0, None, "empty"),
        (3, None, None, "half written"),
        (3, 5, None, "counts 5 records, but lacks number 4"),
        (3, 2, None, "more records"),
        (10, 10, 8192, "cut short"),
    ],
)
def test_a_broken_lmdb_is_refused_by_name(tmp_path, held, count, size, message):
    write_lmdb(tmp_path, CLEAN[:held], count)
    file = tmp_path / "data.mdb"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=rf"data\.mdb .*{message}"):
        read_back(tmp_path)


def test_a_folder_of_several_splits_is_not_merged(tmp_path):
    for split in ("train", "test"):
        write_lmdb(tmp_path / "lmdb" / split, CLEAN, 10)
    with pytest.raises(InputError, match="holds test and train data"):
        read_back(tmp_path)
