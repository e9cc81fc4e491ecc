"""Places on a disk, and in S3 through Arrow's real client and a server on loopback."""

import os

import pytest
from pyarrow import fs
from support.s3 import RUN, STORAGE

from raytrain_ocr import InputError
from raytrain_ocr.files.location import Location, read_text
from raytrain_ocr.runs.lock import locked


@pytest.mark.parametrize("body", [b"", b"<Error><Code>NoSuchKey</Code></Error>"])
def test_a_file_that_is_deleted_during_its_read_is_missing(s3, body):
    (RUN / "claim").write(b"mine")
    s3.after_head, s3.missing = lambda key: s3.objects.pop(key, None), body
    with pytest.raises(FileNotFoundError):
        (RUN / "claim").read()


def test_an_outage_is_waited_out_and_a_refusal_is_not(s3):
    (RUN / "file").write(b"")
    s3.statuses += [500, 502, 503, 504, 429, 408]
    assert (RUN / "file").exists()
    s3.statuses.append(403)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        (RUN / "file").exists()


def test_a_policy_for_one_prefix_is_enough(s3):
    s3.only_prefix = "team/runs/"
    with locked(RUN):
        (RUN / "folder/file").write(b"text")
        assert (STORAGE.folders(), (RUN / "folder/file").read()) == ([RUN], b"text")
        (RUN / "folder").delete()
    with pytest.raises(InputError, match="does not exist"):
        Location.of("s3://other/file").exists()


def test_ray_can_keep_its_files_under_a_policy_for_one_prefix(s3):
    from raytrain_ocr.orchestration.cluster.ray_files import ray_storage

    s3.only_prefix = "team/runs/"
    filesystem, path = ray_storage(RUN)
    filesystem.create_dir(path)
    filesystem.open_output_stream(f"{path}/marker").close()
    assert (RUN / "ray/marker").exists()


def test_the_region_that_a_server_names_beats_the_environment(s3):
    s3.region = "eu-north-1"
    (RUN / "file").write(b"text")
    assert s3.objects == {"team/runs/run/file": b"text"}


def test_the_region_of_a_bucket_on_aws_beats_the_environment(s3, monkeypatch):
    s3.region, connect = "eu-north-1", fs.S3FileSystem
    here, regions = f"http://127.0.0.1:{s3.server_port}", []

    def to_the_mock(region, **_):
        regions.append(region)
        return connect(region=region, endpoint_override=here)

    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: s3.region)
    monkeypatch.setattr(fs, "S3FileSystem", to_the_mock)
    (RUN / "file").write(b"text")
    assert regions == [s3.region]


def test_a_small_file_is_written_without_a_multipart_upload(s3):
    (RUN / "file").write(b"text")
    assert (s3.objects, s3.parts) == ({"team/runs/run/file": b"text"}, {})


def test_a_disk_and_s3_list_the_same(s3, tmp_path):
    for folder in (Location.of(tmp_path / "disk"), RUN):
        for name in ("b/c/deep", "a", ".hidden", ".git/config", "b/.cache/x"):
            (folder / name).write(name.encode())
        assert folder.names() == [".git", ".hidden", "a", "b"]
        assert folder.folders() == [folder / ".git", folder / "b"]
        assert folder.walk() == [".hidden", "a", "b/c/deep"]
        assert all(file.size == len(name) for name, file in folder.files().items())
        assert folder.files().keys() == {*folder.walk(), ".git/config", "b/.cache/x"}
        for no_folder in (folder / "a", folder / "absent"):
            assert not (no_folder.names() or no_folder.folders() or no_folder.files())


def test_only_a_walk_follows_links_and_never_in_a_circle(tmp_path):
    folder, outside = Location.of(tmp_path / "in"), Location.of(tmp_path / "out")
    (folder / os.fsdecode(b"caf\xe9")).write(b"")
    (outside / "file").write(b"")
    for name, target in {"link": outside, "repeat": outside, "up": tmp_path}.items():
        (folder.local / name).symlink_to(str(target))
    assert folder.walk() == ["caf\udce9", "link/file", "repeat", "up"]
    assert sorted(folder.files()) == folder.names() == ["caf\udce9", "link", "repeat", "up"]
    folder.delete_files(folder.files())
    assert (folder.names(), outside.names()) == ([], ["file"])


def test_text_is_read_only_in_the_encoding_that_is_given(tmp_path):
    (file := Location.of(tmp_path / "text")).write("ab".encode("utf-16-le"))
    assert read_text(file, "utf-16-le") == "ab"
    with pytest.raises(InputError, match=r"is not utf-8 text.* or set data\.encoding"):
        read_text(file, setting="data.encoding")
