"""Execution of the external programs `ip` and `nft`."""

import os
import shutil
import subprocess

TIMEOUT_SECONDS = 30


def run_program(program: str, *arguments: str, script: str = "") -> str:
    """Run `program` with `script` on standard input and return its output. Raise `OSError` on any failure."""
    path = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if not path:
        raise OSError(f"the `{program}` program is not installed")
    try:
        result = subprocess.run(
            [path, *arguments],
            input=script,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"`{program}` timed out after {TIMEOUT_SECONDS} s") from None
    if result.returncode:
        first_line = result.stderr.strip().partition("\n")[0]
        raise OSError(f"`{program}` failed with exit status {result.returncode}: {first_line}")
    return result.stdout
