"""Compressed files, archives and UTF-16, as traffic and as labelled data."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile
from compression import zstd

import pytest

from cisa import files as files_module
from cisa.errors import CisaError
from cisa.files import MAX_NESTING, open_decompressed
from cisa.inputs.formats import Formats
from cisa.inputs.merge import FileSet
from cisa.learning.data.delimited import read_bytes
from cisa.records import concatenate_rows
from tests.support import format_port_scan_log

LOG = format_port_scan_log("198.51.100.66", range(1, 101)).encode()


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


ENCODERS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "gzip members": lambda data: (
        gzip.compress(data[:99], mtime=0) + bytes(3) + gzip.compress(data[99:], mtime=0)
    ),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd frames": lambda data: zstd.compress(data[:99]) + zstd.compress(data[99:]),
    "zip": lambda data: build_zip({"logs/": b"", "logs/a": data, "__MACOSX/logs/._a": b"metadata"}),
    "tar": lambda data: build_tar({"a": data}),
    "tar.zst of gzip": lambda data: zstd.compress(build_tar({"a.gz": gzip.compress(data, mtime=0)})),
    "utf-16-le": lambda data: f"\ufeff{data.decode()}".encode("utf-16-le"),
    "zip of utf-16-be": lambda data: build_zip({"a": f"\ufeff{data.decode()}".encode("utf-16-be")}),
}


def read_ports(path, data=None):
    """Write `data` to `path`, if given, and read it. Return the destination ports and the file set."""
    if data is not None:
        path.write_bytes(data)
    files = FileSet([str(path)], Formats(timezone="UTC"))
    return concatenate_rows(list(files.iter_batches()))["dst_port"].tolist(), files


@pytest.mark.parametrize("encoding", ENCODERS)
def test_traffic_and_labelled_data_are_unpacked(tmp_path, encoding):
    ports, files = read_ports(tmp_path / "input", ENCODERS[encoding](LOG))
    assert ports == list(range(1, 101))
    assert list(files.iter_warnings()) == []
    assert read_bytes(tmp_path / "input") == LOG


@pytest.mark.parametrize("encoding", ["gzip", "zstd frames", "tar.zst of gzip", "utf-16-le"])
def test_data_of_many_chunks_is_unchanged(encoding):
    data = (random.Random(1).randbytes(400_000).hex() + "é\U0001f600" * 200_000).encode()
    with open_decompressed(io.BufferedReader(io.BytesIO(ENCODERS[encoding](data)))) as stream:
        assert stream.read() == data


def test_members_of_nested_archives_are_merged_by_time(tmp_path):
    lines = LOG.splitlines(keepends=True)
    inner_zip = build_zip({"b.log": b"".join(lines[1::3]), "README": b"no traffic\n"})
    members = {
        "c.log.gz": gzip.compress(b"".join(lines[2::3])),
        "b.zip": inner_zip,
        "a": b"".join(lines[::3]),
    }
    ports, files = read_ports(tmp_path / "logs.tgz", gzip.compress(build_tar(members)))
    assert ports == list(range(1, 101))
    (warning,) = files.iter_warnings()
    assert warning.startswith(f"{tmp_path}/logs.tgz/b.zip/README: no traffic")
    assert not files.has_failed
    with pytest.raises(CisaError, match="the archive has 3 files"):
        read_bytes(tmp_path / "logs.tgz")


def test_archive_stays_open_while_only_its_iterator_is_referenced(tmp_path):
    (tmp_path / "a.zip").write_bytes(build_zip({"a": LOG}))
    batches = FileSet([str(tmp_path / "a.zip")], Formats(timezone="UTC")).iter_batches()
    assert sum(map(len, batches)) == 100


def test_truncated_gzip_gives_the_records_before_the_cut(tmp_path):
    ports, files = read_ports(tmp_path / "input", gzip.compress(LOG)[:-100])
    assert ports[:50] == list(range(1, 51))
    assert any("cut off" in warning for warning in files.iter_warnings())


def build_nested_gzip(depth):
    return gzip.compress(build_nested_gzip(depth - 1)) if depth else LOG


@pytest.mark.parametrize(
    ("build_data", "reason"),
    [
        (lambda: zstd.compress(bytes(8 << 20)), "expands to more than 500 times"),
        (lambda: build_zip({"a": gzip.compress(bytes(8 << 20))}), "expands to more than 500 times"),
        (lambda: zstd.compress(build_tar({"a": bytes(8 << 20)})), "expands to more than 500 times"),
        (lambda: build_nested_gzip(MAX_NESTING + 1), "more than 4 nested layers"),
        (lambda: build_zip({"a": build_nested_gzip(MAX_NESTING)}), "more than 4 nested layers"),
        (lambda: build_tar(dict.fromkeys("abcdef", LOG)), "more than 5 members"),
        (lambda: build_zip({"[Content_Types].xml": b"<Types/>"}), "save it as CSV"),
        (lambda: build_zip({}), "contains no data"),
    ],
)
def test_file_past_a_limit_is_refused(tmp_path, monkeypatch, build_data, reason):
    monkeypatch.setattr(files_module, "MIN_EXPANSION_BYTES", 1 << 20)
    monkeypatch.setattr(files_module, "MAX_ARCHIVE_MEMBERS", 5)
    _, files = read_ports(tmp_path / "input", build_data())
    assert reason in files.files[0].error
    assert files.has_failed
    with pytest.raises(CisaError, match=reason):
        read_bytes(tmp_path / "input")


@pytest.mark.parametrize("encoding", ENCODERS)
def test_corrupt_data_raises_only_the_documented_errors(encoding):
    generator = random.Random(encoding)
    data = ENCODERS[encoding](LOG[:600])
    error_count = 0
    for _ in range(200):
        corrupt = bytearray(data[: generator.choice([len(data), generator.randrange(1, len(data))])])
        corrupt[generator.randrange(min(len(corrupt), 2048))] = generator.randrange(256)
        try:
            with open_decompressed(io.BufferedReader(io.BytesIO(corrupt))) as stream:
                stream.read()
        except OSError, EOFError:
            error_count += 1
    assert (error_count == 0) == (encoding == "utf-16-le")


def test_zeek_day_has_one_line_about_skipped_logs(tmp_path):
    key_fields = "ts\tuid\tid.orig_h\tid.orig_p\tid.resp_h\tid.resp_p"
    key_values = "1700000000.0\tC1\t192.0.2.1\t40000\t192.0.2.2\t53"
    logs = {
        "conn": (f"{key_fields}\tproto\tconn_state", f"{key_values}\tudp\tS0"),
        "dns": (f"{key_fields}\tproto\tquery", f"{key_values}\tudp\texample.org"),
        "http": (f"{key_fields}\tmethod", f"{key_values}\tGET"),
        "stats": ("ts\tpeer\tmem", "1700000000.0\tzeek\t100"),
    }
    for hour in range(3):
        for name, (fields, values) in logs.items():
            text = f"#separator \\x09\n#path\t{name}\n#fields\t{fields}\n{values}\n"
            (tmp_path / f"{name}.0{hour}:00:00-0{hour + 1}:00:00.log.gz").write_bytes(
                gzip.compress(text.encode())
            )
    ports, files = read_ports(tmp_path)
    assert ports == [53] * 3
    expected = "skipped 9 files named dns, http, stats: no traffic in a recognised format"
    assert list(files.iter_warnings()) == [expected]
