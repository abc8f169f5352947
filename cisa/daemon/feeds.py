"""Construction of the feed and the live input for each configured input."""

import time
from collections.abc import Iterable
from pathlib import Path
from threading import Event
from typing import Any

from cisa.actors.budget import Budget
from cisa.config import Config, Input
from cisa.daemon.scheduling.feed_reader import FeedReader
from cisa.daemon.scheduling.live_input import EventPublisher, LiveInput
from cisa.daemon.state.checkpoints import MAX_INPUTS, load_input_positions
from cisa.errors import CisaError
from cisa.inputs.files import STDIN
from cisa.inputs.formats import Formats
from cisa.inputs.reader import Feed
from cisa.inputs.timelines import get_timeline_ids

# Each feed loads its own kernels or library, so only those in use are imported.
lazy from cisa.inputs.feeds.follow import FollowFeed
lazy from cisa.inputs.feeds.interface import InterfaceFeed
lazy from cisa.inputs.feeds.netflow import NetflowFeed
lazy from cisa.inputs.feeds.replay import ReplayFeed
lazy from cisa.inputs.feeds.stdin import StdinFeed
lazy from cisa.inputs.feeds.syslog import SyslogFeed


def resume_feeds(config: Config, checkpoint_path: Path | None) -> list[Feed]:
    """Open the feeds of `config`, each at its position in the checkpoint, if there is one."""
    return open_feeds(config, load_input_positions(checkpoint_path) if checkpoint_path else {})


def create_live_inputs(
    config: Config, feeds: list[Feed], publisher: EventPublisher, wake: Event, budget: Budget | None = None
) -> list[LiveInput]:
    """Divide the flow capacity of `budget`, by default that of `config`, among `feeds`."""
    flow_capacity = (budget or Budget.from_config(config)).flow_capacity // max(len(feeds), 1)
    return [
        LiveInput(
            get_timeline_ids(index, len(feeds)),
            FeedReader(feed, wake),
            publisher,
            flow_capacity,
            config.answer_seconds,
        )
        for index, feed in enumerate(feeds)
    ]


def open_feeds(config: Config, positions: dict[str, Any]) -> list[Feed]:
    if len(config.inputs) > MAX_INPUTS:
        raise CisaError(f"inputs: at most {MAX_INPUTS} inputs are supported, got {len(config.inputs)}")

    def open_entries(entries: Iterable[Input]) -> list[Feed]:
        return [
            _open_feed(entry, Formats(config.formats, entry.timezone, entry.year), positions)
            for entry in entries
        ]

    feeds = open_entries(entry for entry in config.inputs if entry.interface is None and entry.replay is None)
    captures = [(entry.interface, entry.filter) for entry in config.inputs if entry.interface is not None]
    _reject_duplicates([f"interface:{name}" for name, _ in captures])
    if captures:
        feeds.append(InterfaceFeed(dict(captures)))
    # A replay decodes its first batch when it is opened, which may compile, so the sockets come first.
    feeds += open_entries(entry for entry in config.inputs if entry.replay is not None)
    _reject_duplicates([feed.name for feed in feeds])
    return feeds


def _reject_duplicates(names: list[str]) -> None:
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise CisaError(f"{duplicate} is given twice, so its traffic would count twice")


def _open_feed(entry: Input, formats: Formats, positions: dict[str, Any]) -> Feed:
    def create_text_reader() -> Any:
        return formats.create_text_reader(time.time())

    if entry.netflow is not None:
        return NetflowFeed(entry.netflow, entry.allow)
    if entry.syslog is not None:
        return SyslogFeed(entry.syslog, entry.allow, create_text_reader)
    if entry.follow == STDIN:
        return StdinFeed(create_text_reader)
    if entry.follow is not None:
        path = Path(entry.follow).absolute()
        return FollowFeed(path, create_text_reader, positions.get(f"follow:{path}"))
    assert entry.replay is not None
    name = entry.replay if entry.replay == STDIN else str(Path(entry.replay).absolute())
    return ReplayFeed(name, formats, entry.rate, positions.get(f"replay:{name}"))
