"""On-disk cache of compiled kernels, and its invalidation.

numba's default cache writes to the source directory, which may be read-only, and is not invalidated when a
helper or constant that a kernel imports changes.
"""

import fcntl
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from numba.core import caching, event
from numba.core.runtime import nrt
from platformdirs import user_cache_path

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# Captures the dotted path after `cisa` and the imported names, which may be parenthesised over several lines.
_IMPORT_PATTERN = re.compile(rb"^from cisa((?:\.\w+)*) import (\((?:#.*|[^)#])*+\)|.*)", re.MULTILINE)
_MAX_UNUSED_SECONDS = 90 * 86400
_CHECKSUM_BYTES = 4

# Called on a cache miss, before this process compiles the kernel. It may fill the cache by other means.
miss_handler: ContextVar[Callable[[], None] | None] = ContextVar("miss_handler", default=None)


@functools.cache
def get_cache_directory() -> Path:
    """Return a writable cache directory that the current user owns, creating it if necessary."""
    candidates = [user_cache_path("cisa"), Path(tempfile.gettempdir(), f"cisa-{os.getuid()}")]
    for directory in candidates:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # The cache contains executable code, so a directory that another user owns is never used.
        if directory.lstat().st_uid == os.getuid() and os.access(directory, os.W_OK):
            return directory
    return Path(tempfile.mkdtemp(prefix="cisa-"))


@functools.cache
def _find_imported_modules(path: Path) -> list[Path]:
    """Return the source files in this package that the module at `path` imports at its top level.

    In `from cisa.package import name`, `name` is a submodule or is defined in the package's `__init__.py`.
    """
    candidates = []
    for dotted_path, names in _IMPORT_PATTERN.findall(path.read_bytes()):
        target = _PACKAGE_DIRECTORY.joinpath(*dotted_path.decode().split("."))
        if not (target / "__init__.py").is_file():
            candidates.append(target.with_suffix(".py"))
            continue
        candidates.append(target / "__init__.py")
        for name in re.findall(r"\w+", names.decode()):
            candidates.append(target / f"{name}.py")
            candidates.append(target / name / "__init__.py")
    return [candidate for candidate in candidates if candidate.is_file()]


@functools.cache
def _hash_module(path: Path) -> bytes:
    """Hash a module's source and its path, which is relative if the module is in this package."""
    module_path = path.relative_to(_PACKAGE_DIRECTORY) if path.is_relative_to(_PACKAGE_DIRECTORY) else path
    return hashlib.sha256(os.fsencode(module_path) + b"\0" + path.read_bytes()).digest()


@functools.cache
def _compute_fingerprint(path: Path) -> bytes:
    """Hash the module at `path` and every module of this package that it imports, transitively."""
    digest = hashlib.sha256()
    visited = set()
    stack = [path]
    while stack:
        module_path = stack.pop()
        if module_path not in visited:
            visited.add(module_path)
            digest.update(_hash_module(module_path))
            stack.extend(_find_imported_modules(module_path))
    return digest.digest()


@functools.cache
def print_compilation_notice() -> None:
    """Print the notice, once per process."""
    print("cisa: compiling for this machine; later runs start at once", file=sys.stderr, flush=True)


@functools.cache
def _delete_unused_entries() -> None:
    """Delete cache entries not read for `_MAX_UNUSED_SECONDS`, such as those of earlier releases.

    Deleting an entry that is still in use only causes a recompilation.
    """
    for index_path in list(get_cache_directory().glob("*/*.nbi")):
        with suppress(OSError):
            if time.time() - index_path.stat().st_atime > _MAX_UNUSED_SECONDS:
                for path in index_path.parent.glob(f"{index_path.stem}.*"):
                    path.unlink()


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """A listener that is true during compilation, so that a supervisor does not report a stall."""

    depth = 0

    def on_start(self, _event: Any) -> None:
        self.depth += 1

    def on_end(self, _event: Any) -> None:
        self.depth -= 1

    def __bool__(self) -> bool:
        return self.depth > 0


compilation_listener = _CompilationListener()
event.register("numba:compile", compilation_listener)


class _CacheLocator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Maps a kernel to a cache directory named after its module's fingerprint."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> _CacheLocator:
        return cls(function, file)

    def get_cache_path(self) -> str:
        # Content-addressed: installations share identical entries and never overwrite different ones.
        return str(get_cache_directory() / f"{Path(self._py_file).stem}-{self.get_source_stamp().hex()[:20]}")

    def get_source_stamp(self) -> bytes:
        return _compute_fingerprint(Path(self._py_file))


class _CacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_CacheLocator,)


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)


class _ChecksummedCacheFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """A kernel's index and data files. A file that is missing, truncated or corrupt is a cache miss."""

    def load(self, key: Any) -> Any:
        # After the loss of an index, a data file's name is reused, so the file states its own key.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def _load_index(self) -> Any:
        return self._load_data(self._index_name) or {}

    def _save_index(self, overloads: Any) -> None:
        self._save_data(self._index_name, overloads)

    def _load_data(self, name: str) -> Any:
        try:
            content = Path(self._data_path(name)).read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        # The checksum covers numba's version, so that another version's file is never unpickled.
        if content[:_CHECKSUM_BYTES] != _compute_checksum(self._version.encode() + payload):
            return None
        return pickle.loads(payload)

    def _save_data(self, name: str, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(_compute_checksum(self._version.encode() + payload) + payload)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """A numba function cache that is keyed by fingerprint, and tolerates corruption and write errors.

    A miss takes a file lock, so that concurrent processes compile each kernel once. The caller must call
    `release_lock` after the compilation.
    """

    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )
        self._lock_descriptor: int | None = None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports the whole compiler, which takes longer than a small analysis.
        nrt.rtsys.initialize(target_context)
        compiled = self._load_overload(sig, target_context)
        if compiled is not None:
            return compiled
        if handle_miss := miss_handler.get():
            handle_miss()
        else:
            print_compilation_notice()
        _delete_unused_entries()
        self._acquire_lock()
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            print(f"cisa: cannot cache compiled code: {error}", file=sys.stderr)

    def release_lock(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _acquire_lock(self) -> None:
        if self._lock_descriptor is not None:
            return
        path = Path(self.cache_path, f"{self._impl.filename_base}.lock")
        with suppress(OSError):  # without the lock, a kernel may be compiled twice
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock_descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)
