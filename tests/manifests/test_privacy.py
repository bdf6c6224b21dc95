import sys

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from ovd_manifests.cli import new_app, run
from ovd_manifests.errors import UserError
from ovd_manifests.privacy import locate, shareable, without_secrets
from ovd_manifests.store import Store


@given(st.text("abAB/+=%_-:", min_size=1).map("SECRET{}SECRET".format))
def test_no_form_of_url_keeps_its_secret(secret):
    for url, plain in (
        (f"http://me:{secret}@host:80/a", "http://host:80/a"),
        (f"s3://key:{secret}@bucket/a", "s3://bucket/a"),
        (f"https://host/a?sig={secret}&b=1", "https://host/a"),
    ):
        assert shareable(url) == plain
        assert str(UserError(f"cannot read '{url}': gone")) == f"cannot read '{plain}': gone"


@pytest.mark.parametrize("url", ["https://SECRET@host/a", "https://me:p@SECRET@host/a"])
def test_tokens_and_passwords_with_an_at_sign(url):
    assert without_secrets(url) == "https://host/a"


@pytest.mark.parametrize(
    "text", ["http://host:8000/a@2x.jpg", "s3://b/a@b", "what? me@x.org", "out/a?b", "RN50"]
)
def test_other_text_is_left_alone(text):
    assert shareable(text) == locate(text) == text


def test_a_hidden_path_is_found_again_only_on_this_machine(tmp_path, monkeypatch):
    hidden = shareable("/home/alice/my clip")
    assert "alice" not in hidden and "my clip" in hidden and hidden != shareable("/home/bob/my clip")
    assert shareable(hidden) == hidden and locate(hidden) == "/home/alice/my clip"
    monkeypatch.setenv("OVD_CACHE", str(tmp_path))
    assert locate(hidden) == hidden


def test_credentials_in_a_buckets_address_are_refused():
    with pytest.raises(UserError, match=r"cannot open s3://bucket/a: .*environment"):
        Store("s3://key:SECRET@bucket/a")


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    program = new_app("A program.")

    @program.command()
    def fail(kind: str = typer.Argument()):
        raise {"os": OSError, "bug": KeyError}[kind]("http://me:SECRET@host/a?sig=SECRET")

    return program


def test_a_librarys_error_is_shown_without_secrets(app, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["program", "fail", "os"])
    with pytest.raises(SystemExit, match=r"^error: http://host/a$"):
        run(app)
    monkeypatch.setattr(sys, "argv", ["program", "fail", "bug"])
    with pytest.raises(KeyError) as raised:
        run(app)
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert capsys.readouterr().err.endswith("KeyError: 'http://host/a'\n")


def test_version(app):
    assert CliRunner().invoke(app, ["--version"]).output.startswith("ovdkit 0.")
