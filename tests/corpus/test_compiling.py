import copy

import pytest
import torch
from torch import nn

from ovd_corpus import compiling, hardware
from ovd_corpus.fast_paths import FastPaths

CPU = torch.device("cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()) for _ in range(2)))


def train_once(model, rows=5):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(torch.randn(rows, 8))
    output.square().sum().backward()
    return [output, *(each.grad for each in model.parameters())]


def compiled(model, wanted=True, dynamic=True):
    paths = FastPaths(aloud=True)
    compiling.Compiler(paths, CPU, torch.float32, wanted).layers(model, dynamic)
    return paths


@pytest.fixture
def backend(monkeypatch):
    """Sets what the traced graphs are handed to, since Inductor takes a minute on a processor."""
    torch.compiler.reset()

    def use(chosen):
        monkeypatch.setattr(
            compiling,
            "compile_form",
            lambda plain, dynamic: torch.compile(plain, backend=chosen, dynamic=dynamic),
        )

    yield use
    torch.compiler.reset()


def wrong_outputs(graph, _inputs):
    return lambda *inputs: [each * 1.1 for each in graph(*inputs)]


def wrong_gradients(graph, _inputs):
    return lambda *inputs: [2 * each - each.detach() for each in graph(*inputs)]


def without_headers(_graph, _inputs):
    raise RuntimeError("fatal error: Python.h: No such file or directory")


@pytest.mark.parametrize(
    ("chosen", "verdict"),
    [
        ("eager", "used"),
        (wrong_outputs, "disagreed"),
        (wrong_gradients, "disagreed"),
        (without_headers, "failed"),
    ],
)
def test_a_step_is_the_plain_one_whatever_the_compiler_does(backend, capsys, chosen, verdict):
    backend(chosen)
    model = network()
    expected = train_once(copy.deepcopy(model))
    paths = compiled(model)
    torch.testing.assert_close(train_once(model), expected)
    assert paths.ran() == {"compiled layers": verdict}
    assert capsys.readouterr().err.count("going on without compiled layers") == (verdict != "used")


def test_running_out_of_recompilations_is_said(backend, monkeypatch, capsys):
    backend("eager")
    model = network()
    paths = compiled(model, dynamic=False)
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 3)
    for rows in range(2, 6):
        torch.testing.assert_close(train_once(model, rows), train_once(network(), rows))
    assert paths.ran() == {"compiled layers": "failed"}
    assert "going on without compiled layers" in capsys.readouterr().err


def test_nothing_is_compiled_without_python_h_or_when_it_is_off(backend, monkeypatch, tmp_path, capsys):
    backend(without_headers)
    monkeypatch.setattr(hardware.sysconfig, "get_config_var", lambda name: str(tmp_path))
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    for wanted, verdict in ((False, "off"), (True, "unavailable")):
        model = network()
        paths = compiled(model, wanted)
        train_once(model)
        assert paths.ran() == {"compiled layers": verdict}
    assert capsys.readouterr().err.count("Python.h is missing") == 1
