"""Checkpoint files in the object store. Each shard has a bucket, so its owner can purge leftover chunks."""

from pathlib import Path

import anyio
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import DigestMismatchError, NotFoundError

from cisa.cluster.nats.schema import MAX_MESSAGE_BYTES

_OBJECT_NAME = "checkpoint"
BASE_TIMEOUT_SECONDS = 30
MIN_BYTES_PER_SECOND = 1 << 20


def _get_bucket_name(shard: str) -> str:
    return f"cisa-{shard}"


async def upload_checkpoint(client: Client, shard: str, path: Path) -> None:
    """Store `path` as the checkpoint of `shard`. The old one is replaced only when the upload is complete."""
    jetstream = client.jetstream()
    try:
        store = await jetstream.object_store(_get_bucket_name(shard))
    except NotFoundError:
        store = await jetstream.create_object_store(_get_bucket_name(shard))
    meta = api.ObjectMeta(options=api.ObjectMetaOptions(max_chunk_size=MAX_MESSAGE_BYTES))
    with path.open("rb") as file:
        info = await store.put(_OBJECT_NAME, file, meta)
    await jetstream.purge_stream(f"OBJ_{_get_bucket_name(shard)}", keep=(info.chunks or 0) + 1)


async def download_checkpoint(client: Client, shard: str, path: Path) -> None:
    """Write the checkpoint of `shard` to `path`: no file if there is none, an empty file if it is corrupt."""
    path.unlink(missing_ok=True)
    try:
        store = await client.jetstream().object_store(_get_bucket_name(shard))
        info = await store.get_info(_OBJECT_NAME)
    except NotFoundError:
        return
    with path.open("wb") as file:
        if (await store.status()).stream_info.state.messages <= (info.chunks or 0):
            return
        try:
            with anyio.fail_after(BASE_TIMEOUT_SECONDS + (info.size or 0) / MIN_BYTES_PER_SECOND):
                await store.get(_OBJECT_NAME, file)
        except DigestMismatchError:
            file.truncate(0)
