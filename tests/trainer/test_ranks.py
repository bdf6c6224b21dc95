"""Two processes with no launcher, which so cannot be what ends them."""

import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import signal, time
from torch.distributed.distributed_c10d import _get_default_store
from ovd_trainer.distributed import join_ranks

signal.signal(signal.SIGTERM, signal.SIG_IGN)
with join_ranks() as ranks:
    print(ranks.gather(lambda: ranks.rank), flush=True)
    if ranks.rank == {failing}:
        raise KeyError("the fault")
    {waiting}
"""


def run_two_ranks(waiting, failing=1, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | place | {"WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, "-c", PROGRAM.format(waiting=waiting, failing=failing)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank}, **options) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=180)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1]
    return outputs


# NCCL first waits for a key in the store, and later in calls that no closed connection interrupts.
@pytest.mark.parametrize(
    ("waiting", "failing"),
    [("_get_default_store().get('never')", 1), ("time.sleep(3600)", 0), ("ranks.gather(int)", 1)],
)
def test_one_ranks_error_ends_the_other(waiting, failing):
    outputs = run_two_ranks(waiting, failing)
    other = outputs[1 - failing]
    assert "KeyError: 'the fault'" in outputs[failing]
    assert "[0, 1]" in other and f"rank {1 - failing} stops, since" in other and "Traceback" not in other


def test_gloo_that_cannot_connect_is_explained():
    outputs = run_two_ranks("pass", GLOO_SOCKET_IFNAME="absent0")
    assert any("set GLOO_SOCKET_IFNAME on every node" in output for output in outputs)
