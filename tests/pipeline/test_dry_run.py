import re

import pytest

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_pipeline.jobs.shards.dry_run import Rehearsal, forecast_job
from ovd_pipeline.jobs.shards.job import check_job
from tests.pipeline.helpers import InlineRunner, coco, run, spec_of, write, write_coco


@pytest.fixture
def forecast(monkeypatch, tiny):
    inline = InlineRunner()
    monkeypatch.setattr("ovd_pipeline.engine.runner.Runner.run", lambda _, *work: inline.run(*work))
    monkeypatch.setattr(Rehearsal, "hardware_for", lambda *_: inline.hardware)

    def dry_run(dataset, out, *overrides, with_captions=True):
        job = check_job(spec_of(dataset, *tiny, *overrides), Store(out), with_captions)
        return forecast_job(job, Rehearsal(workers=1))

    return dry_run


def test_a_sample_foretells_the_whole_and_leaves_nothing(forecast, tiny, tmp_path):
    dataset = write_coco(tmp_path / "set", coco(12, objects=2))
    (tmp_path / "set" / "11.jpg").unlink()
    text = forecast(dataset, tmp_path / "out" / "run", "select=clip", "shard_images=null")
    assert not (tmp_path / "out").exists()
    assert "skipped images: 1 (missing image 1)" in text and "tried: 5 images with 10 objects" in text
    assert re.search(r"captions: [\d.,]+ objects/s on each of 1 workers: \d+ seconds for 22\n", text)
    manifest = run(dataset, tmp_path / "out", tiny)
    foretold = 1000 * float(re.search(r"disk: ([\d.]+)kB", text)[1])
    assert foretold == pytest.approx(sum(info.size for info in manifest.files.values()), rel=0.25)


def test_it_refuses_what_the_run_would(forecast, tmp_path):
    dataset = write_coco(tmp_path / "set")
    with pytest.raises(UserError, match="not a folder that you may write to"):
        forecast(dataset, dataset / "out")
    with pytest.raises(UserError, match=r"prompts\.npy is in the way"):
        forecast(dataset, write(tmp_path / "own" / "prompts.npy", "mine").parent)
    for picture in (tmp_path / "set").glob("*.jpg"):
        write(picture, "<html>")
    with pytest.raises(UserError, match="none of the 3 images that were tried"):
        forecast(dataset, tmp_path / "out", with_captions=False)
