"""A Ray cluster of three hosts, each a network namespace that can reach only the others."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

from tests.pipeline.helpers import as_options, caption_rows, coco, run, write_coco
from tests.pipeline.test_command_line import PIPELINE, has_namespaces, wait_for

HOSTS = [f"ovd{os.getpid()}-{number}" for number in range(3)]
HEAD = "10.77.0.1:6390"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def kill_host(host):
    for pid in subprocess.run(["ip", "netns", "pids", host], capture_output=True).stdout.split():
        subprocess.run(["kill", f"-{signal.SIGKILL}", pid], capture_output=True)


def start(host, *arguments, token="a-secret-for-this-test", home="/tmp", **options):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    environment |= {"RAY_AUTH_TOKEN": token} if token else {}
    environment["RAY_TMPDIR"] = home
    command = ["ip", "netns", "exec", host, PIPELINE, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.DEVNULL, **options)


@pytest.fixture
def cluster():
    if not has_namespaces():
        pytest.skip("needs the right to make network namespaces")
    with ExitStack() as stack:
        for number, host in enumerate(HOSTS):
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            if number == 0:
                ip(f"-n {host} link add eth0 type bridge")
            else:
                ip(f"-n {host} link add eth0 type veth peer name port{number} netns {HOSTS[0]}")
                ip(f"-n {HOSTS[0]} link set port{number} master eth0 up")
            ip(f"-n {host} address add 10.77.0.{number + 1}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
            ip(f"-n {host} link set lo up")
        for number, host in enumerate(HOSTS):
            role = (
                [f"--address={HEAD}", "--num-cpus=1"] if number else ["--head", "--port=6390", "--num-cpus=0"]
            )
            # These hosts share one disk, on which their sockets must not collide.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
            stack.callback(kill_host, host)
            address, memory = f"--node-ip-address=10.77.0.{number + 1}", "--object-store-memory=100000000"
            start(host, "node", *role, address, memory, f"--temp-dir={scratch}", home=scratch)
        yield


def test_a_cluster_that_loses_a_node_writes_the_same_captions(cluster, tiny, tmp_path):
    dataset, out = write_coco(tmp_path / "set", coco(40, objects=3)), tmp_path / "out"
    command = ["captions", dataset, "--address", HEAD, *as_options(tiny)]
    driver = start(HOSTS[0], *command, "--out", out, "--nodes", 3, stderr=subprocess.PIPE)
    wait_for(lambda: len(list(out.glob("captions/*.parquet"))) >= 12, driver)
    kill_host(HOSTS[2])
    _, errors = driver.communicate(timeout=400)
    assert driver.returncode == 0, errors
    run(dataset, tmp_path / "alone", tiny)
    assert caption_rows(out) == caption_rows(tmp_path / "alone")

    for token in (None, "wrong"):
        stranger = start(
            HOSTS[0], *command, "--out", tmp_path / "refused", token=token, stderr=subprocess.PIPE
        )
        _, errors = stranger.communicate(timeout=200)
        assert stranger.returncode == 1 and "cannot join" in errors and "Traceback" not in errors, errors
    assert not (tmp_path / "refused").exists()
