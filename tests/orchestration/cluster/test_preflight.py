"""The checks that each node makes before any work."""

from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.preflight import code_problem, storage_problem
from raytrain_ocr.orchestration.version import code_version


def test_a_node_names_what_it_lacks(tmp_path):
    probe, data = Location.of(tmp_path / "probe"), Location.of(tmp_path / "data/shards.json")
    assert "does not see what the driver wrote" in storage_problem(probe, [data])
    (probe / "driver").write(b"")
    assert f"does not see {data.parent}." in storage_problem(probe, [data])
    data.write(b"")
    assert storage_problem(probe, [data]) is None
    assert "the driver runs" in code_problem(code_version() | {"torch": "1.0"})
    assert code_problem(code_version()) is None
