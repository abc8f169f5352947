"""The `cisa compile` command."""

import subprocess
import sys

from tests.support import ENVIRONMENT

# A new process, since other tests have loaded kernels into this one.
SCRIPT = """
from cisa.cli.compile import compile_kernels
from cisa.cli.demo import run_demo
from cisa.compiled.cache import KernelCache

def refuse_kernel(cache, signature, target_context):
    raise SystemExit(f"no warm-up step reaches {cache}")

compile_kernels()
KernelCache.load_overload = refuse_kernel
run_demo()
"""


def test_an_analysis_after_compile_needs_no_other_kernel():
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "flagged" in result.stdout
