"""The parser state of each syslog session, so that one sender's table header or dates affect no other."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from cisa.inputs.feeds.stream import ReaderFactory, TextStream
from cisa.inputs.reader import InputStats
from cisa.records import Records, concatenate_rows

MAX_SESSIONS = 512
MAX_SESSIONS_PER_ADDRESS = 64
SESSION_TIMEOUT_SECONDS = 600.0  # an idle session can be replaced after this long
TOO_MANY_SESSIONS_WARNING = f"more than {MAX_SESSIONS} active senders; the others share one parser state"


type Peer = tuple[str, int]  # the remote address and port of a TCP connection or a series of datagrams


@dataclass
class _Session:
    stream: TextStream
    last_message_time: float


class SyslogSessions:
    """A text stream for each peer. A new port inherits the table header of its address's last session."""

    def __init__(self, make_reader: ReaderFactory, stats: InputStats) -> None:
        self._make_reader = make_reader
        self._stats = stats
        self._sessions: dict[Peer, _Session] = {}  # least recently active first
        self._peers_by_address: dict[str, list[Peer]] = {}  # in the same order
        self._shared_stream = TextStream(make_reader, stats)

    def parse_messages(self, messages_by_peer: Mapping[Peer, list[bytes]]) -> Records:
        now = time.monotonic()
        parts = []
        for peer, messages in messages_by_peer.items():
            stream = self._get_stream(peer, now)
            stream.reader.set_peer_address(peer[0])
            parts.append(stream.parse_chunk(b"\n".join([*messages, b""])))
        return concatenate_rows(parts)

    def _get_stream(self, peer: Peer, now: float) -> TextStream:
        """Return the stream of `peer`, and mark its session as the most recently active."""
        stream = self._remove_session(peer) if peer in self._sessions else self._create_stream(peer, now)
        if stream is None:
            self._stats.add_warning(TOO_MANY_SESSIONS_WARNING)
            return self._shared_stream
        self._sessions[peer] = _Session(stream, now)
        self._peers_by_address.setdefault(peer[0], []).append(peer)
        return stream

    def _create_stream(self, peer: Peer, now: float) -> TextStream | None:
        """Return a stream for a new session, or None if that would evict an active one of another address."""
        siblings = self._peers_by_address.get(peer[0], [])
        previous_reader = self._sessions[siblings[-1]].stream.reader if siblings else None
        if len(siblings) >= MAX_SESSIONS_PER_ADDRESS:
            self._remove_session(siblings[0])
        elif len(self._sessions) >= MAX_SESSIONS:
            oldest_peer, oldest_session = next(iter(self._sessions.items()))
            is_idle = now - oldest_session.last_message_time > SESSION_TIMEOUT_SECONDS
            if not (is_idle or siblings):
                return None
            self._remove_session(oldest_peer if is_idle else siblings[0])
        stream = TextStream(self._make_reader, self._stats)
        if previous_reader:
            stream.reader.inherit_table(previous_reader)
        return stream

    def _remove_session(self, peer: Peer) -> TextStream:
        siblings = self._peers_by_address[peer[0]]
        siblings.remove(peer)
        if not siblings:
            del self._peers_by_address[peer[0]]
        return self._sessions.pop(peer).stream
