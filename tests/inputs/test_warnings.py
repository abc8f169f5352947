"""The lifetime of a live input's warnings."""

import time
from contextlib import closing
from threading import Event

from cisa.daemon.scheduling.feed_reader import WARNING_EXPIRY_SECONDS, FeedReader
from cisa.inputs.feeds.follow import FollowFeed
from tests.inputs.text_lines import make_reader


def test_warnings_last_as_long_as_their_cause(tmp_path):
    path = tmp_path / "firewall.log"
    with closing(FollowFeed(path, make_reader)) as feed:
        reader = FeedReader(feed, Event())
        feed.stats.add_warning("once")
        feed.stats.add_rejection("malformed", "line 1")
        for interval_count in (1, 2, 3):
            feed.stats.add_warning("recurring")
            reader.update_warnings(time.monotonic() + interval_count * WARNING_EXPIRY_SECONDS)
        assert feed.stats.warnings == [f"{path} does not exist; waiting for it", "recurring"]
        path.touch()
        feed.poll_batch(0)
        assert feed.stats.warnings == ["recurring"]
