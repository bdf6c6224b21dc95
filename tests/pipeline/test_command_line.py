"""ovd-pipeline as users call it, Ray included."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from tests.pipeline.helpers import as_options, caption_rows, coco, run, write_coco

PIPELINE = str(Path(sys.executable).with_name("ovd-pipeline"))
ROOT = Path(__file__).parents[2]


def call(*arguments, **options):
    return subprocess.run(
        [PIPELINE, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def has_namespaces():
    return (
        shutil.which("ip") and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, "the run ended early"
        time.sleep(0.01)


def test_help_imports_nothing_heavy():
    imported = call("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "captions" in imported.stdout and not re.search(
        r"\| +(torch|ray|numpy|pyarrow)$", imported.stderr, re.M
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["captions", "vg_dedup"], r"(?s)data/vg/objects\.json +\(missing\).*https://"),
        (["captions", "vg"], "one of: .*vg_dedup"),
        (["shards", "--set", "margin=-1"], "margin"),
        (["captions", "--set", "prefix=off"], "one of contains, name, none"),
        (["captions", "--part", "0/2"], "from 1 to N"),
        (["verify", "."], r"manifest\.json is missing"),
    ],
)
def test_mistakes_get_a_message(tmp_path, arguments, message):
    result = call(*arguments, cwd=tmp_path)
    assert result.returncode == 1 and re.search(message, result.stderr) and "Traceback" not in result.stderr


def test_inspect_draws_the_demo(tmp_path):
    assert "planned: 5 images, 12 objects" in call("inspect", cwd=tmp_path).stdout
    assert Image.open(tmp_path / "out/demo-inspect/preview-00.jpg").size == (512, 512)


def test_make_keeps_a_path_as_it_is():
    path = "my $(data)/it's `here`; x.json"
    command = subprocess.run(
        ["make", "--no-print-directory", "-n", "captions", f"DATASET={path}"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    line = command.stdout.strip().splitlines()[-1].replace(".venv/bin/ovd-pipeline", "printf '%s\\n'")
    assert subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout.splitlines()[1] == path


def test_a_killed_run_resumes(tiny, tmp_path):
    dataset, out = write_coco(tmp_path / "set", coco(20, objects=3)), tmp_path / "out"
    command = [PIPELINE, "captions", str(dataset), "--out", str(out), *as_options(tiny)]
    first = subprocess.Popen([*command, "--workers", "1"], stderr=subprocess.DEVNULL)
    wait_for(lambda: len(list(out.glob("captions/*.parquet"))) >= 2, first)
    first.kill()
    assert first.wait() != 0 and not (out / "manifest.json").exists()
    done = {path: path.stat().st_mtime_ns for path in out.glob("captions/*.parquet")}

    second = call(*command[1:])
    assert second.returncode == 0 and "objects: 60" in second.stdout, second.stderr
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())
    run(dataset, tmp_path / "undisturbed", tiny)
    assert caption_rows(out) == caption_rows(tmp_path / "undisturbed")

    again = call(*command[1:], env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert again.stdout == second.stdout and not re.search(r"\| +(torch|ray)$", again.stderr, re.M)
    assert call("verify", out).returncode == 0


def test_a_local_run_stays_on_loopback(tiny, tmp_path):
    if not (has_namespaces() and shutil.which("strace")):
        pytest.skip("needs strace, and the right to make network namespaces")
    trace = tmp_path / "trace"
    traced = 'ip link set lo up && exec strace -f --seccomp-bpf -e trace=connect,bind,sendto -o "$@"'
    command = [PIPELINE, "captions", write_coco(tmp_path / "set"), "--out", tmp_path / "out", "--workers=1"]
    subprocess.run(
        ["unshare", "-n", "sh", "-c", traced, "sh", trace, *command, *as_options(tiny)], check=True
    )
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_version():
    assert re.fullmatch(r"ovdkit \d+\.\d+\.\d+\n", call("--version").stdout)
