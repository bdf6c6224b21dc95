import uuid
from html.parser import HTMLParser

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import silhouette_score
from typer.testing import CliRunner

from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.corpus import Corpus
from ovd_manifests.errors import UserError
from ovd_manifests.settings import resolve
from ovd_manifests.store import Store
from ovd_pipeline.cli import app
from ovd_pipeline.jobs.corpus.inputs import read_inputs
from ovd_pipeline.jobs.corpus.job import build_corpus
from ovd_pipeline.jobs.corpus.settings import CorpusSettings
from ovd_pipeline.reports.corpus import corpus_page
from ovd_pipeline.reports.summary import summarise_corpus
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, write
from tests.tiny_models import ROUNDING

LISTED = [
    "bus",
    "school bus",
    "buses",
    "hot dog",
    "dog",
    "toy bear",
    "zebra",
    "kite",
    "<script>alert(1)</script>",
]
TSV = (
    "a man with a dog\thttp://a\n" * 3
    + "two tennis rackets\thttp://b\n" * 2
    + "a unicorn\thttp://c\n\thttp://d\n"
)


class Interrupted(InlineRunner):
    def run(self, task, units):
        super().run(task, units[:2])
        if task.name == "embedding":
            raise KeyboardInterrupt


@pytest.fixture
def build(tmp_path, tiny_clip, monkeypatch):
    monkeypatch.setattr("ovd_pipeline.jobs.corpus.job.UNIT_CONCEPTS", 3)
    monkeypatch.setattr("ovd_pipeline.jobs.corpus.caption_files.PIECE_BYTES", 100)

    def build(out, *overrides, tsv=TSV, listed=LISTED, exclude=(), runner=None):
        defaults = [f"text_encoder={tiny_clip}", "imagenet=false", "clusters=[4, 2]", "frequency_above=1"]
        settings = resolve(CorpusSettings, {}, [*defaults, *overrides], "test")
        captions = [str(write(tmp_path / "web.tsv", tsv))] if tsv is not None else []
        inputs = read_inputs(
            "none", captions, [str(write(tmp_path / "mine.txt", "\n".join(listed)))], exclude
        )
        store = Store(out if "://" in str(out) else tmp_path / out)
        build_corpus(settings, inputs, store, runner or InlineRunner())
        return Corpus(store)

    return build


def test_the_files_open_without_ovdkit_and_hold_what_they_should(build, tmp_path, tiny_clip):
    corpus = build("out")
    rows = {row["name"]: row for row in pq.read_table(tmp_path / "out/concepts.parquet").to_pylist()}
    assert list(rows) == sorted([*LISTED, "man", "tennis racket"])
    assert rows["dog"] == {"name": "dog", "sources": ["mine.txt", "web.tsv"], "mentions": 3}
    expected = TextEncoder.load(tiny_clip).encode([f"a photo of a {name}" for name in rows])
    np.testing.assert_allclose(np.load(tmp_path / "out/embeddings.npy"), expected, atol=ROUNDING)
    assert np.load(tmp_path / "out/centroids-4.npy").shape == (4, 32) and corpus.cluster_counts == [2, 4]
    counts = corpus.manifest.counts
    assert (counts["captions"], counts["blank_captions"], counts["rare_concepts"]) == (6, 1, 1)
    assert "intact" in verify_output(corpus.store) and not (tmp_path / "out/work").exists()
    with pytest.raises(UserError, match="only into 2, 4"):
        corpus.centroids(3)


def test_ray_object_storage_and_a_windows_list_give_the_same_files(build, runner):
    files = build("plain").manifest.files
    assert build("ray", runner=runner).manifest.files == files
    assert build(f"memory://{uuid.uuid4()}").manifest.files == files
    untidy = ["\ufeff\r", *(f"{name.upper()}\r\n\r" for name in reversed(LISTED))]
    assert build("windows", listed=untidy).manifest.files == files


def test_a_rerun_does_only_what_is_left(build):
    with pytest.raises(KeyboardInterrupt):
        build("out", runner=Interrupted())
    with pytest.raises(UserError, match="seed: was 0, now 1"):
        build("out", "seed=1")
    runner = InlineRunner()
    assert build("out", runner=runner).manifest.files == build("whole").manifest.files
    build("out", runner=runner)
    assert runner.ran == [("embedding", 2), ("embedding", 3)]


def test_a_lost_file_is_noticed_and_made_again(build, tmp_path):
    corpus = build("out")
    (tmp_path / "out/centroids-2.npy").unlink()
    with pytest.raises(UserError, match=r"centroids-2\.npy: missing"):
        Corpus(corpus.store)
    assert build("out").manifest.files == corpus.manifest.files


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"listed": []}, "mine.txt holds no concepts"),
        ([], {"tsv": ""}, "web.tsv holds no captions"),
        ([], {"tsv": TSV + "no address\n"}, "web.tsv, line 8"),
        (["clusters=50"], {"tsv": None}, "50 clusters of 9 concepts"),
        (["clusters=50"], {}, "50 clusters of 11 concepts"),
        (["clusters=0"], {}, "clusters"),
        (["template=a photo"], {}, "template"),
        (["frequency_above=100"], {}, "lower --set frequency_above"),
    ],
)
def test_bad_input_harms_no_corpus_and_blocks_no_rerun(build, tmp_path, overrides, options, message):
    earlier = build("earlier")
    before = {path: path.read_bytes() for path in (tmp_path / "earlier").iterdir()}
    with pytest.raises(UserError):
        build("earlier", *overrides, **options)
    assert {path: path.read_bytes() for path in (tmp_path / "earlier").iterdir()} == before
    with pytest.raises(UserError, match=message):
        build("new", *overrides, **options)
    assert build("new").manifest.files == earlier.manifest.files


def test_a_strangers_files_are_left_alone(build, tmp_path):
    notes = write(tmp_path / "other" / "work" / "notes.txt", "precious")
    build("other")
    assert notes.read_text() == "precious"
    path = write(tmp_path / "out" / "embeddings.npy", "precious")
    with pytest.raises(UserError, match="another --out"):
        build("out")
    assert path.read_text() == "precious"


def test_exclude_removes_novel_names_with_their_plurals_and_kinds(build, tmp_path):
    corpus = build("out", exclude=["ov_coco", str(write(tmp_path / "novel.txt", "Kite"))])
    excluded = pq.read_table(tmp_path / "out/excluded.parquet")["name"].to_pylist()
    assert excluded == ["bus", "buses", "dog", "hot dog", "kite", "school bus"]
    assert len(corpus.concepts) == len(corpus.embeddings) == 5
    assert "--exclude, listed in excluded.parquet: 6" in summarise_corpus(corpus.store, corpus.manifest)


def test_the_command_needs_no_dataset_and_says_so(tmp_path, tiny_clip, monkeypatch):
    monkeypatch.setattr("ovd_pipeline.engine.runner.Runner.run", lambda _, *job: InlineRunner().run(*job))
    options = ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--set", f"text_encoder={tiny_clip}"]
    result = CliRunner().invoke(app, ["corpus-clusters", *options], catch_exceptions=False)
    assert "stand-in for the paper's 28,535" in result.stdout
    corpus = Corpus(Store(tmp_path / "out"))
    assert 27_000 <= len(corpus.concepts) <= 30_000 and corpus.cluster_counts == [128, 1024]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_keeps_text_as_text(build, tmp_path):
    corpus = build("out")
    CliRunner().invoke(app, ["report", str(tmp_path / "out")], catch_exceptions=False)
    page = Page((tmp_path / "out/report.html").read_text())
    assert "script" not in page.tags and LISTED[-1] in page.texts
    assert page.tags.count("circle") == len(corpus.concepts) and page.tags.count("rect") == 2 + 4
    assert all(address.startswith("#") for address in page.addresses)
    labels = (corpus.embeddings @ corpus.centroids(4).T).argmax(axis=1)
    assert f"{silhouette_score(corpus.embeddings, labels, metric='cosine'):.3f}" in page.texts


def test_a_corpus_of_one_concept_has_a_report(build):
    assert "undefined" in corpus_page(build("out", "clusters=1", tsv=None, listed=["dog"]))
