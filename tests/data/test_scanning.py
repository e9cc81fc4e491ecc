"""Images are checked in chunks of a bounded size."""

import pyarrow as pa
import pytest
from support.label_rows import IMAGE, with_images

from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage import scan as scanning
from raytrain_ocr.files.location import Location


@pytest.mark.parametrize("loose", [True, False])
def test_a_chunk_is_bounded_in_bytes_though_images_grow(tmp_path, monkeypatch, loose):
    large = IMAGE + bytes(50_000)
    (with_images(tmp_path, "small.png") / "large.png").write_bytes(large)
    monkeypatch.setattr(scanning, "CHUNK", 20)
    monkeypatch.setattr(scanning, "CHUNK_BYTES", 100_000, raising=False)
    monkeypatch.setattr(scanning, "in_parallel", map)
    files = [tmp_path / name for name in ["small.png"] * 40 + ["large.png"] * 50]
    samples = (
        Sample(file.name, str(n), image=Location.of(file) if loose else file.read_bytes())
        for n, file in enumerate(files)
    )
    batches = list(scanning.scan(samples, keep_images=True))
    assert [len(batch) for batch in batches[:2]] == [20, 20]
    assert max(batch.nbytes for batch in batches) < 200_000 + len(large)
    assert pa.Table.from_batches(batches)["label"].to_pylist() == list(map(str, range(90)))
