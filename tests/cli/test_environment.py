"""The command's process: its standard error, its OpenMP threads and oneDNN's caches."""

import os
import re
import subprocess
import sys

import pytest

from tests.command import ROOT

USUAL = {
    name: value for name, value in os.environ.items() if not name.startswith(("OMP_WAIT", "GOMP_", "ONEDNN_", "LRU_"))
}


def run(script, redirection="", **environment):
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, script]
    return subprocess.run(command, cwd=ROOT, env=USUAL | environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_whatever_writes_to_a_closed_or_full_stderr_carries_on(redirection):
    script = """
import contextlib, socket, sys, tqdm, aserve.cli
with contextlib.suppress(SystemExit):
    aserve.cli.main(["--version"])
print("lost", file=sys.stderr, flush=True)
list(tqdm.tqdm(range(3)))
print(socket.socket().fileno() > 2)
"""
    result = run(script, redirection)
    assert (result.returncode, result.stdout.splitlines()[1:]) == (0, ["True"])


def test_a_redirected_log_has_no_bars_and_idle_threads_soon_sleep(scripted_folder):
    flags = [str(scripted_folder), "--device=cpu", "--max-total-tokens=256", "--input-len=8", "--output-len=2"]
    result = run(f"import aserve.cli; aserve.cli.main(['bench', 'latency', *{flags}])", OMP_DISPLAY_ENV="verbose")
    assert "Loading took" in result.stderr
    assert "Loading weights" not in result.stderr
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)) == {"3000"}


@pytest.mark.parametrize(("own", "expected"), [({"OMP_WAIT_POLICY": "ACTIVE"}, "None"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_the_users_own_wait_policy_stays(own, expected):
    script = "import os, aserve.cli; aserve.cli.main(['chat']); print(os.environ.get('GOMP_SPINCOUNT'))"
    assert run(script, **own).stdout.strip() == expected


def test_steps_of_many_sizes_do_not_pile_up_compiled_products():
    script = """
import aserve.cli; aserve.cli.main(['chat'])
import resource, torch
from aserve.kernels.gemm.linear import reference_fused_linear
resident, weight = [], torch.zeros(128, 128)
for rows in range(1, 1025):
    reference_fused_linear(torch.zeros(rows, 128), weight, None, None, 0.0, None, None, 1.0)
    resident.append(int(open('/proc/self/statm').read().split()[1]) * resource.getpagesize())
print((resident[-1] - resident[255]) >> 20)
"""
    assert int(run(script).stdout) < 64
