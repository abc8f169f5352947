"""Following a log file across rotations and restarts."""

import gzip
import json
import lzma
import os
import random
import shutil
from compression import zstd
from pathlib import Path

import pytest

from cisa.errors import CisaError
from cisa.inputs.feeds import follow
from cisa.inputs.feeds.follow import FollowFeed
from tests.inputs.text_lines import format_ufw_line, make_reader

COMPRESSORS = {".gz": gzip.compress, ".xz": lzma.compress, ".zst": zstd.compress}
ROTATION_METHODS = ["rename", "copytruncate", *COMPRESSORS]


class FollowedLog:
    """A log in which the destination port is the line number, and a feed that follows it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line_count = 0
        self.received_ports: list[int] = []
        self.feed: FollowFeed | None = None

    def get_rotated_path(self, suffix):
        return self.path.with_name(self.path.name + suffix)

    def append_lines(self, count, path=None):
        path = path or self.path
        with path.open("a") as file:
            file.writelines(format_ufw_line(self.line_count + index + 1) for index in range(count))
        self.line_count += count
        os.utime(path, (self.line_count, self.line_count))

    def start_feed(self):
        """Start a feed. If one is open, close it and resume at its position after a JSON round trip."""
        position = None
        if self.feed:
            position = json.loads(json.dumps(self.feed.get_position()))
            self.feed.close()
        self.feed = FollowFeed(self.path, make_reader, position)

    def poll_feed(self):
        """Read one batch, and return whether there was one."""
        records = self.feed.poll_batch(0)
        if records is None:
            return False
        self.received_ports += records["dst_port"].tolist()
        return True

    def drain_feed(self):
        while self.poll_feed():
            pass

    def rotate_file(self, method):
        for generation in range(12, 0, -1):
            for suffix in ("", *COMPRESSORS):
                rotated_path = self.get_rotated_path(f".{generation}{suffix}")
                if rotated_path.exists():
                    rotated_path.rename(self.get_rotated_path(f".{generation + 1}{suffix}"))
        if method == "copytruncate":
            shutil.copy2(self.path, self.get_rotated_path(".1"))
            self.path.write_bytes(b"")
        elif method in COMPRESSORS:
            self.get_rotated_path(f".1{method}").write_bytes(COMPRESSORS[method](self.path.read_bytes()))
            shutil.copystat(self.path, self.get_rotated_path(f".1{method}"))
            self.path.unlink()
        else:
            self.path.rename(self.get_rotated_path(".1"))

    def assert_lines_read_once(self):
        self.drain_feed()
        assert self.received_ports == list(range(1, self.line_count + 1))


@pytest.fixture
def log(tmp_path):
    log = FollowedLog(tmp_path / "ufw.log")
    yield log
    if log.feed:
        log.feed.close()


@pytest.mark.parametrize("should_restart", [False, True])
@pytest.mark.parametrize("rotation_count", [1, 3, 12])
@pytest.mark.parametrize("method", ROTATION_METHODS)
def test_rotation_neither_loses_nor_repeats_lines(log: FollowedLog, method, rotation_count, should_restart):
    log.append_lines(5)
    log.start_feed()
    log.drain_feed()
    for _ in range(rotation_count):
        log.append_lines(7)
        log.rotate_file(method)
    log.append_lines(20)
    if should_restart:
        log.start_feed()
    log.assert_lines_read_once()
    log.start_feed()
    log.append_lines(2)
    log.assert_lines_read_once()
    assert not log.feed.stats.warnings


@pytest.mark.parametrize("seed", range(20))
def test_random_order_of_writes_rotations_reads_and_restarts(log, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(follow, "GRACE_SECONDS", rng.choice([0, 30]))
    actions = [lambda: log.append_lines(rng.randrange(1, 9)), log.drain_feed, log.start_feed, log.poll_feed]
    log.append_lines(1)
    log.start_feed()
    for _ in range(4):
        for action in rng.choices(actions, k=4):
            action()
        log.rotate_file(rng.choice(ROTATION_METHODS))
        log.append_lines(1)
    log.assert_lines_read_once()


def test_unread_copies_above_the_limit_are_reported(log, monkeypatch):
    monkeypatch.setattr(follow, "MAX_UNREAD_COPIES", 2)
    log.start_feed()
    for _ in range(3):
        log.append_lines(1)
        log.rotate_file("rename")
    log.start_feed()
    log.drain_feed()
    assert log.received_ports == [2, 3]
    assert any("the oldest 1 are skipped" in warning for warning in log.feed.stats.warnings)


def test_late_writes_to_the_renamed_file_are_read(log):
    log.append_lines(2)
    log.start_feed()
    log.rotate_file("rename")
    log.drain_feed()
    log.path.touch()
    log.drain_feed()
    log.append_lines(3, log.get_rotated_path(".1"))
    log.append_lines(3)
    log.assert_lines_read_once()


def test_rotation_of_a_symlink_target_is_followed(log, tmp_path):
    (tmp_path / "real").mkdir()
    link = log.path
    log.path = tmp_path / "real" / "fw.log"
    link.symlink_to(log.path)
    log.append_lines(2)
    log.feed = FollowFeed(link, make_reader)
    log.drain_feed()
    log.append_lines(2)
    log.rotate_file(".gz")
    log.drain_feed()
    log.append_lines(2)
    log.assert_lines_read_once()


def test_truncation_is_detected_after_the_file_grows_past_the_old_offset(log: FollowedLog):
    log.append_lines(3)
    log.start_feed()
    log.drain_feed()
    log.path.write_bytes(b"")
    log.append_lines(9)
    log.assert_lines_read_once()
    assert "no copy was found" in log.feed.stats.warnings[0]


def test_partial_line_is_completed_after_a_restart(log):
    line = format_ufw_line(8080)
    split_offset = line.index("8080") + 2
    log.path.write_text(format_ufw_line(1) + line[:split_offset])
    log.start_feed()
    log.drain_feed()
    log.start_feed()
    with log.path.open("a") as file:
        file.write(line[split_offset:])
    log.drain_feed()
    assert log.received_ports == [1, 8080]


def test_older_rotations_are_not_read_at_first_start(log):
    log.append_lines(4, log.get_rotated_path(".1"))
    log.append_lines(1)
    log.start_feed()
    log.drain_feed()
    assert log.received_ports == [5]


def test_missing_file_is_read_once_it_exists(log: FollowedLog):
    log.start_feed()
    assert log.feed.poll_batch(0) is None
    assert "waiting" in log.feed.stats.warnings[0]
    log.append_lines(2)
    log.assert_lines_read_once()


def test_directory_is_rejected(tmp_path):
    with pytest.raises(CisaError, match="not a regular file"):
        FollowFeed(tmp_path, make_reader)
