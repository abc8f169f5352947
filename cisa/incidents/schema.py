"""The schema of `incidents.db`, its migrations, and opening the file."""

import os
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from cisa.errors import CisaError
from cisa.incidents.search_keys import build_stored_search_keys

# The columns that a search filters and sorts on. Scanning the index backwards gives the default order.
# `low` and `high` are the bounds of the subject's address range.
SEARCH_COLUMNS = "severity, is_open, last_seen, first_seen, class, attempts, is_group, low, high, words"

# The script at index N upgrades version N to N + 1. A new file runs all of them. Never edit a released one.
MIGRATIONS = (
    f"""
    CREATE TABLE incidents (
        id TEXT PRIMARY KEY, subject, updated, acknowledged, suppressed, {SEARCH_COLUMNS}, body
    );
    CREATE INDEX incidents_by_update ON incidents (updated);
    CREATE INDEX incidents_by_class ON incidents (class);
    CREATE INDEX incidents_listed ON incidents (suppressed DESC, {SEARCH_COLUMNS}, acknowledged);
    CREATE TABLE alerts (number INTEGER PRIMARY KEY AUTOINCREMENT, incident TEXT, raised REAL, body TEXT);
    CREATE INDEX alerts_by_incident ON alerts (incident);
    CREATE TABLE sinks (name TEXT PRIMARY KEY, delivered INTEGER);
    """,
    f"""
    ALTER TABLE incidents ADD COLUMN withdrawn NOT NULL DEFAULT 0;
    DROP INDEX incidents_listed;
    CREATE INDEX incidents_listed ON incidents (suppressed DESC, {SEARCH_COLUMNS}, acknowledged, withdrawn);
    CREATE TABLE quarantine (table_name TEXT, quarantined REAL, error TEXT, body BLOB);
    -- Open incidents that retention removed, without their features. A restart continues them too.
    CREATE TABLE pruned_open (id TEXT PRIMARY KEY, body);
    CREATE TRIGGER incident_inserted AFTER INSERT ON incidents
    BEGIN DELETE FROM pruned_open WHERE id = new.id; END;
    """,
    """
    -- The addresses and services of each incident, by its rowid. See search_keys.py.
    CREATE VIRTUAL TABLE incident_keys USING fts5(keys, tokenize = ascii, detail = none, columnsize = 0);
    INSERT INTO incident_keys (rowid, keys)
    SELECT rowid, build_search_keys(CAST(body AS BLOB)) FROM incidents ORDER BY rowid;
    CREATE TRIGGER incident_deleted AFTER DELETE ON incidents
    BEGIN DELETE FROM incident_keys WHERE rowid = old.rowid; END;
    """,
    """
    CREATE TABLE notes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, incident TEXT, created REAL, author TEXT, text TEXT
    );
    CREATE INDEX notes_by_incident ON notes (incident);
    CREATE TRIGGER incident_notes_deleted AFTER DELETE ON incidents
    BEGIN DELETE FROM notes WHERE incident = old.id; END;
    CREATE TABLE resolutions (incident TEXT PRIMARY KEY, resolution TEXT, resolved REAL, body TEXT);
    CREATE TABLE silences (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT);
    CREATE TABLE audit (
        number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, actor TEXT, action TEXT, incident TEXT,
        subject TEXT, detail TEXT
    );
    CREATE INDEX audit_by_incident ON audit (incident);
    ALTER TABLE alerts ADD COLUMN event TEXT NOT NULL DEFAULT 'alert';
    ALTER TABLE alerts ADD COLUMN blocks TEXT NOT NULL DEFAULT '[]';
    """,
)
VERSION = len(MIGRATIONS)

_PRIMARY_CODE_MASK = 0xFF


def is_disk_error(error: sqlite3.Error) -> bool:
    """Return whether `error` can be due to a full disk, which SQLite often reports as an I/O error."""
    code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def connect_database(target: Path | str) -> sqlite3.Connection:
    """Connect to a path or a URI. Corrupt text is read with replacement characters instead of raising."""
    connection = sqlite3.connect(target, uri=isinstance(target, str), check_same_thread=False)
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def get_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def is_migrated(connection: sqlite3.Connection) -> bool:
    """Return whether the file has the current schema. A full disk can delay the migration."""
    return get_version(connection) == VERSION


def migrate_schema(connection: sqlite3.Connection) -> None:
    """Upgrade the database to `VERSION`, in one transaction per version."""
    connection.create_function("build_search_keys", 1, build_stored_search_keys)
    for version in range(get_version(connection), VERSION):
        connection.executescript(f"BEGIN; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;")


def open_writer(path: Path) -> sqlite3.Connection:
    """Open the file at `path` for writing, after creating or migrating it if necessary."""
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(closing(connect_database(path)))
        connection.execute("PRAGMA journal_mode = WAL")
        migrate_schema(connection)
        connection.execute("SELECT count(*) FROM sinks").fetchall()  # creates the write-ahead log's index
        cleanup.pop_all()
    return connection


def _format_read_only_uri(path: Path) -> str:
    return f"{path.resolve().as_uri()}?mode=ro"


def open_reader(path: Path) -> sqlite3.Connection:
    """Open the file at `path` read-only. If a full disk has no space for its lock files, use no locks."""
    connection = connect_database(_format_read_only_uri(path))
    try:
        get_version(connection)
    except sqlite3.Error as error:
        connection.close()
        if not is_disk_error(error):
            raise
        return _open_without_locks(path)
    return connection


def _open_without_locks(path: Path) -> sqlite3.Connection:
    """Open the file at `path` read-only, with the index of its write-ahead log in memory."""
    uri = _format_read_only_uri(path)
    if not path.with_name(f"{path.name}-wal").exists():
        return connect_database(f"{uri}&immutable=1")
    # `immutable` would ignore the log, which holds the last commits before a crash.
    connection = connect_database(f"{uri}&vfs=unix-none")
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)  # closing must not delete the log
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def create_empty_database() -> sqlite3.Connection:
    connection = connect_database(":memory:")
    migrate_schema(connection)
    return connection


def read_schema_version(path: Path) -> int:
    """Read the version without modifying the file. Raise `sqlite3.DatabaseError` if the file is corrupt."""
    # Checked before opening, because SQLite would create its -wal and -shm files with the same mode.
    for suffix in ("", "-wal", "-shm"):
        file_path = path.with_name(path.name + suffix)
        if file_path.exists() and not os.access(file_path, os.R_OK | os.W_OK):
            raise CisaError(
                f"{file_path}: is read-only or unreadable for this user; check its owner and mode"
            )
    with closing(open_reader(path)) as connection:
        version = get_version(connection)
        if version <= VERSION:
            check_result = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
            if check_result != "ok":
                raise sqlite3.DatabaseError(" ".join(check_result.split()))
    return version
