"""What the three roles share: a name, a connection, error counters, and ownership of shards.

A shard is a unit of ownership: a partition, the shared algorithms, or the console.
"""

import logging
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio.abc
import nats.errors
from nats.aio.client import Client
from starlette.applications import Starlette

from cisa.cluster.concurrency import map_concurrently
from cisa.cluster.nats.connection import NatsConnection, SetUpCallback
from cisa.cluster.nats.layout import CONSOLE, SHARED, get_request_subject, get_status_subject
from cisa.cluster.nats.schema import Rejections, encode_message
from cisa.cluster.nats.streams import delete_consumer
from cisa.cluster.queries import PartitionsQuery
from cisa.config import Config
from cisa.daemon.process import Process, ThreadGroup
from cisa.errors import CisaError
from cisa.monitoring.status import MemberStatus
from cisa.web.access import AccessMiddleware, AccessPolicy
from cisa.web.probes import build_probe_routes
from cisa.web.server import Listener

log = logging.getLogger(__name__)

STATUS_INTERVAL_SECONDS = 1.0
OWNER_TIMEOUT_SECONDS = 5.0  # a shard's owner that does not reply for this long is replaced
STANDBY_POLL_SECONDS = 1.0


class Member:
    """The identity of one process in the cluster, and its claim to shards."""

    def __init__(self, config: Config, name_suffix: str, set_up: SetUpCallback) -> None:
        self.role = config.cluster.role or ""
        self.name = config.cluster.name or f"{socket.gethostname().partition('.')[0]}-{name_suffix}"
        self.session = secrets.token_hex(8)
        self.connection = NatsConnection(config.cluster, self.name, set_up)
        self.rejected = Rejections()
        self.lost = Counter[str]()  # by reason
        self._has_claimed = False
        self._was_on_standby = False

    def get_status(
        self, level: int, connection_count: int, byte_count: int, backlog_bytes: int, partitions: str = ""
    ) -> MemberStatus:
        return MemberStatus(
            self.name,
            self.role,
            partitions,
            self.connection.is_connected,
            level,
            connection_count,
            byte_count,
            backlog_bytes,
            dict(self.rejected),
            dict(self.lost),
        )

    async def claim_shards(self, client: Client, shards: Sequence[str], stream: str) -> None:
        """Wait until no other process replies for `shards`.

        Raise `CisaError` if this process owned them and was replaced while it was disconnected.
        """
        if self._has_claimed and await self.check_claim(client, shards, stream):
            return
        if self._was_on_standby and not self._has_claimed:
            await anyio.sleep(OWNER_TIMEOUT_SECONDS)  # after a server outage, the owner reconnects first
        while shard := await _find_owned_shard(client, shards):
            if self._has_claimed:
                raise _build_takeover_error(shard)
            if not self._was_on_standby:
                log.warning(
                    "another %s holds %s; standing by until it stops", self.role, describe_shard(shard)
                )
            self._was_on_standby = True
            await anyio.sleep(STANDBY_POLL_SECONDS)

    def get_consumer_name(self, shard: str) -> str:
        """Return a per-session name, so a replaced process cannot read its successor's messages."""
        return f"{shard}-{self.session}"

    async def complete_takeover(
        self, client: Client, shards: Sequence[str], stream: str, tasks: anyio.abc.TaskGroup
    ) -> None:
        """Delete the consumers of earlier owners of `shards`, and start checking the claim periodically.

        This process must have created its consumers already.
        """

        async def monitor_claim() -> None:
            while True:
                await anyio.sleep(OWNER_TIMEOUT_SECONDS)
                await self.check_claim(client, shards, stream)

        for name in await _fetch_consumer_shards(client, shards, stream):
            if not name.endswith(self.session):
                await delete_consumer(client, stream, name)
        self._has_claimed = True
        tasks.start_soon(monitor_claim)

    async def check_claim(self, client: Client, shards: Sequence[str], stream: str) -> bool:
        """Raise `CisaError` if another process has a consumer for one of `shards`.

        Return False if the server has no consumer for any of them, as after its restart.
        """
        consumers = await _fetch_consumer_shards(client, shards, stream)
        for name, shard in consumers.items():
            if not name.endswith(self.session):
                raise _build_takeover_error(shard)
        return bool(consumers)

    @asynccontextmanager
    async def run_connection(self, tasks: anyio.abc.TaskGroup) -> AsyncIterator[None]:
        connection_thread = ThreadGroup(tasks, self.connection.run)
        yield
        await connection_thread.stop_threads()


async def _fetch_consumer_shards(client: Client, shards: Sequence[str], stream: str) -> dict[str, str]:
    """Return the shard by consumer name, for the consumers of `stream` that belong to `shards`."""
    names = (consumer.name for consumer in await client.jsm().consumers_info(stream))
    return {name: shard for name in names if (shard := name.partition("-")[0]) in shards}


def _build_takeover_error(shard: str) -> CisaError:
    return CisaError(f"another process has taken over {describe_shard(shard)}")


def describe_shard(shard: str) -> str:
    return {SHARED: "the shared algorithms", CONSOLE: "the findings"}.get(shard, f"partition {shard}")


async def _find_owned_shard(client: Client, shards: Sequence[str]) -> str | None:
    """Return the first of `shards` for which a process replies."""
    ownership = await map_concurrently(partial(_has_owner, client), shards)
    return next((shard for shard, is_owned in zip(shards, ownership, strict=True) if is_owned), None)


async def _has_owner(client: Client, shard: str) -> bool:
    try:
        await client.request(
            get_request_subject(shard), encode_message(PartitionsQuery()), OWNER_TIMEOUT_SECONDS
        )
    except nats.errors.NoRespondersError, TimeoutError:
        return False
    return True


class Node(Process):
    """A sensor or a worker. It reports to the console, and serves HTTP only if it is given an address."""

    member: Member

    def __init__(self, load_config: Callable[[], Config], config: Config) -> None:
        super().__init__(load_config)
        self._listener = Listener(config.listen) if config.listen else None

    async def publish_status(self, client: Client) -> None:
        while True:
            await anyio.sleep(STATUS_INTERVAL_SECONDS)
            await client.publish(get_status_subject(self.member.role), encode_message(self.get_status()))

    @asynccontextmanager
    async def join_cluster(self, tasks: anyio.abc.TaskGroup) -> AsyncIterator[str]:
        """Run the connection and the health probes, and yield the ready message."""
        member = self.member
        listener = self._listener
        async with member.run_connection(tasks):
            if listener:
                routes = build_probe_routes(self.get_status, self.is_healthy, self._is_working)
                application = AccessMiddleware(Starlette(routes=routes), AccessPolicy(listener.is_loopback))
                await listener.start_application(tasks, application)
            url_text = f" at {listener.url}" if listener else ""
            yield f"ready{url_text}; {member.role} {member.name} on {member.connection.address}"
        if listener:
            await listener.stop_server()

    def _is_working(self) -> bool:
        return self.is_ready and self.is_healthy() and self.member.connection.is_connected
