"""The directory of a daemon's checkpoint, incidents and alerts, locked by one daemon at a time."""

import fcntl
import logging
import os
import secrets
import sqlite3
from pathlib import Path

from platformdirs import user_state_path

from cisa.daemon.state import checkpoint_file
from cisa.errors import CisaError
from cisa.files import read_secret
from cisa.incidents import schema

log = logging.getLogger(__name__)


def get_state_path(configured_path: str | None) -> Path:
    return Path(configured_path or os.environ.get("STATE_DIRECTORY") or user_state_path("cisa"))


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.checkpoint_path = path / "checkpoint"
        self.database_path = path / "incidents.db"
        self.history_path = path / "history"
        self.models_path = path / "models"
        self.feedback_path = path / "feedback.json"
        self.eve_path = path / "eve.json"
        self._token_path = path / "token"
        self.corrupt_count = 0
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_WRONLY | os.O_CREAT, 0o640)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CisaError(f"{path}: another daemon is using this state directory") from None
        except OSError as error:
            raise CisaError(f"{path}: cannot be the state directory: {error.strerror}") from None
        existed = self.checkpoint_path.exists()
        self.has_checkpoint = checkpoint_file.is_usable(self.checkpoint_path)
        if existed and not self.has_checkpoint:
            self.corrupt_count += 1
        self._validate_database()

    def ensure_token(self) -> str:
        """Return the token in the token file, generating one if the file is missing or empty."""
        path = self._token_path
        if path.exists() and path.stat().st_size:
            return read_secret(path)
        token = secrets.token_urlsafe(32)
        try:
            path.touch(0o600)
            path.chmod(0o600)
            path.write_text(token + "\n")
        except OSError as error:  # a full disk must not prevent detection
            log.warning("%s: %s; the API is unavailable until a reload can write it", path, error.strerror)
        else:
            log.info("the API and the console need the token in %s", path)
        return token

    def _validate_database(self) -> None:
        if not self.database_path.exists():
            return
        try:
            checkpoint_file.reject_newer_version(
                self.database_path, schema.read_schema_version(self.database_path), schema.VERSION
            )
        except sqlite3.OperationalError as error:
            # For example, a denied permission. The file itself may be intact.
            raise CisaError(f"{self.database_path}: {error}") from None
        except sqlite3.DatabaseError as error:
            self.corrupt_count += 1
            for path in self.database_path.parent.glob(f"{self.database_path.name}*"):
                if path.suffix in (".db", ".db-wal", ".db-shm"):
                    checkpoint_file.quarantine_file(path, error)
