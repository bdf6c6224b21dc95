import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ovd_corpus.fast_paths import FastPaths
from ovd_manifests.errors import GpuError

VALUES = torch.tensor([3.0, 4.0, -torch.inf])


def broken():
    raise RuntimeError("backend='inductor' raised:\nfatal error: Python.h: No such file\n/home/me/main.c")


@given(st.floats(0, 2).filter(lambda shift: abs(shift - 0.5) > 1e-3))
def test_the_tolerance_is_a_share_of_the_plain_outputs_length(shift):
    shifted = VALUES + torch.tensor([shift, 0, 0])
    assert FastPaths().prove("path", lambda: [VALUES, shifted], lambda: [VALUES, VALUES], 0.1) == (
        shift < 0.5
    )


@pytest.mark.parametrize(
    ("fast", "verdict"),
    [
        (broken, "failed"),
        (lambda: VALUES * torch.nan, "disagreed"),
        (lambda: VALUES.clamp(min=0), "disagreed"),
        (lambda: VALUES[None], "disagreed"),
    ],
)
def test_a_broken_path_is_bypassed_said_and_recorded(fast, verdict):
    paths = FastPaths()
    assert not paths.prove("kernel", fast, lambda: VALUES, 0.1)
    assert paths.ran() == {"kernel": verdict} and not paths.are_sound()
    (notice,) = paths.notices()
    assert notice.startswith(f"going on without kernel ({verdict}: ")
    assert ("Python.h" in notice) == (fast is broken)


def test_a_path_that_overwrites_the_plain_result_does_not_agree_with_itself():
    buffer = torch.ones(3, dtype=torch.float64)
    assert not FastPaths().prove("graph", lambda: buffer.mul_(2), lambda: buffer, 0.1)


def test_a_path_that_is_off_or_impossible_is_never_called():
    paths = FastPaths()
    assert not paths.allow("a", wanted=False)
    assert not paths.allow("b", wanted=True, obstacle="no compiler")
    assert not paths.prove("a", broken, broken, 0.1) and not paths.prove("b", broken, broken, 0.1)
    assert paths.ran() == {"a": "off", "b": "unavailable"} and paths.are_sound()
    assert paths.notices() == ["going on without b (unavailable: no compiler)"]


def test_proving_draws_none_of_the_runs_random_numbers():
    before = torch.get_rng_state()
    assert FastPaths().prove("dropout", lambda: torch.rand(9), lambda: torch.rand(9), 0)
    assert torch.equal(before, torch.get_rng_state())


def test_a_path_that_ruins_the_gpu_ends_the_run_with_advice(monkeypatch):
    def ruin():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", broken)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(GpuError, match=r"illegal memory access.*turned off"):
        FastPaths().prove("kernel", ruin, lambda: VALUES, 0.1)
