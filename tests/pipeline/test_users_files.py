"""No command removes or replaces a file of the user's in its output folder."""

import io

import pytest
from typer.testing import CliRunner

from ovd_manifests.errors import UserError
from ovd_pipeline.cli import app
from tests.pipeline.helpers import as_options, image_bytes, picture, run, write, write_coco

RELEASED_SHARDS = "tests/released/1/shards"


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_shards_beside_the_users_files_leave_them_alone(tiny, tmp_path):
    dataset = write_coco(tmp_path)
    for name in ("train.zip.partial", "labels.partial/a.txt", "shards/b.partial", "ovd-work/notes.txt"):
        write(tmp_path / name, "mine")
    before = contents(tmp_path)
    for _ in range(2):
        run(dataset, tmp_path, tiny, with_captions=False)
        assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("job", "name"),
    [
        *(("shards", name) for name in ("prompts.npy", "skipped.parquet", "classes.parquet/a", "shards")),
        *(("shards", name) for name in ("prompts-mean80.npy", "shards/a.tar", "manifest.json")),
        *(("corpus-clusters", name) for name in ("excluded.parquet", "embeddings.npy", "centroids-2.npy")),
        ("inspect", "preview-01.jpg"),
        ("report", "report.html"),
    ],
)
def test_a_file_in_the_way_is_refused_before_anything_is_written(tiny, tmp_path, request, job, name):
    dataset = write_coco(tmp_path / "set")
    concepts = write(tmp_path / "concepts.txt", "cup\nbus\n")
    arguments = {
        "shards": [dataset, *as_options(tiny)],
        "corpus-clusters": ["--concepts", concepts, *as_options(["imagenet=false", "clusters=2"])],
        "inspect": [dataset],
        "report": [request.config.rootpath / RELEASED_SHARDS],
    }
    write(tmp_path / "out" / name, image_bytes(picture()))
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match=f"out/{name.removesuffix('/a')} is (in the way|not an ovdkit)"):
        command(job, *arguments[job], "--out", tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_inspect_replaces_its_own_previews_and_those_of_the_release(tmp_path):
    released = io.BytesIO()
    picture().save(released, "JPEG", quality=90)
    write(tmp_path / "out" / "preview-07.jpg", released.getvalue())
    dataset = write_coco(tmp_path / "set")
    for limit in (3, 1):
        command("inspect", dataset, "--out", tmp_path / "out", "--limit", limit)
        assert len(list(tmp_path.glob("out/*.jpg"))) == limit


def test_report_replaces_its_own_page_with_or_without_a_record(tiny, tmp_path):
    run(write_coco(tmp_path / "set"), tmp_path / "shards", tiny, with_captions=False)
    arguments = ["report", tmp_path / "shards", "--out"]
    command(*arguments, tmp_path / "new")
    command(*arguments, tmp_path / "new")
    page = (tmp_path / "new" / "report.html").read_bytes()
    released = write(tmp_path / "old" / "report.html", page.replace(b"<h1>", b"<h1>Older "))
    command(*arguments, tmp_path / "old")
    assert released.read_bytes() == page
