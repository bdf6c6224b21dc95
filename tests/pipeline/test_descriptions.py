"""From a captioner's answers to descriptions and negatives, and from those to every part of an output."""

import json
import shutil
from unittest import mock

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import read_manifest, write_manifest
from ovd_manifests.records import described_phrases
from ovd_manifests.store import Store
from ovd_pipeline.captioning.describing import Describer
from ovd_pipeline.captioning.interface import Crop
from ovd_pipeline.captioning.questions import Question
from ovd_pipeline.captioning.sampler import Sampler
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.datasets.plan import make_plan
from ovd_pipeline.jobs.shards import job
from ovd_pipeline.reports.shards import shards_page
from ovd_pipeline.reports.summary import summarise
from ovd_pipeline.reports.verify import verify_output
from tests.pipeline.helpers import InlineRunner, caption_rows, coco, image_bytes, run, write
from tests.pipeline.test_job import samples
from tests.pipeline.test_sampler import TOKENIZER, Scripted
from tests.tiny_models import ROUNDING

COLOURS = ["red", "green", "blue"]
ASK = {"ask": "What color is the {name}?", "answer": "The {name} is", "choices": COLOURS}


def describe(answers, name="bus", area=1e4, **question):
    """`answers` has, for what has been said of the answer, the next tokens' probabilities."""
    describer = Describer(CaptionSettings(questions=(Question(**ASK | question),)))

    def next_tokens(turns):
        return [list(answers[turn.opening.removeprefix(f" The {name} is")].items()) for turn in turns]

    return describer.describe([Crop("1", name, None, area=area)], next_tokens)[0]


def test_a_sure_answer_is_true_and_only_unlikely_ones_are_false():
    assert describe({"": {" red": 0.9, " green": 0.099, " blue": 0.001}}) == (["red bus"], ["blue bus"])
    assert describe({"": {" red": 0.5, " green": 0.499, " blue": 0.001}}) == ([], ["blue bus"])
    answer = {"": {" red": 0.998, " green": 0.001, " blue": 0.001}}
    assert describe(answer, alike=[["red", "green"]]) == (["red bus"], ["blue bus"])


def test_it_abstains_from_small_objects_other_topics_and_names_that_answer():
    assert describe({}, area=100) == ([], [])
    assert describe({"": {" parked": 0.7, " red": 0.3}}) == ([], [])
    assert describe({}, name="red panda") == ([], [])
    assert describe({}, name="tennis players", never=["people"]) == ([], [])
    assert describe({}, name="teddy bear", only=["animals"]) == ([], [])


def test_a_choice_that_may_lie_below_the_listed_tokens_is_no_negative():
    assert describe({"": {" red": 0.8, " a": 0.1}}) == (["red bus"], [])


def test_choices_that_begin_alike_are_followed_and_spellings_add_up():
    answers = {
        "": {" light": 0.9, " gray": 0.05, " grey": 0.05},
        " light": {" blue": 0.999, " green": 0.001},
    }
    found = describe(answers, choices=["light blue", "light green", "gray/grey"])
    assert found == (["light blue bus"], ["light green bus"])
    found = describe({"": {" gray": 0.4, " Grey": 0.4, " red": 0.2}}, choices=["gray/grey", "red"])
    assert found == (["gray bus"], [])


@given(st.lists(st.floats(0.0001, 1), min_size=3, max_size=3), st.text("ab {}<0", min_size=1, max_size=8))
def test_a_name_stays_text_and_the_likeliest_choice_is_never_denied(weights, name):
    name = f"x{name}x"
    chances = {f" {colour}": weight / sum(weights) for colour, weight in zip(COLOURS, weights, strict=True)}
    true, false = describe({"": chances}, name=name)
    best = f"{COLOURS[np.argmax(weights)]} {name}"
    assert true in ([], [best]) and best not in false


@pytest.mark.parametrize(
    "mistake", [{"phrase": "{name}"}, {"choices": ["red", "Red"]}, {"alike": [["red", "pink"]]}]
)
def test_a_faulty_question_is_refused(mistake):
    with pytest.raises(ValueError, match="choice"):
        Question(**ASK | mistake)


def test_the_subject_comes_before_every_question():
    describer = Describer(CaptionSettings(subject="chess", questions=(Question(**ASK),)))
    next_tokens = mock.Mock(return_value=[[(" red", 1.0)]])
    describer.describe([Crop("1", "pawn", None)], next_tokens)
    assert next_tokens.call_args[0][0][0].prompt == "This image is about chess. What color is the pawn?"


class ColourReader(Scripted):
    """A captioner that answers with its crop's strongest channel."""

    def __init__(self, settings, device, dtype):
        super().__init__(" on a table.")

    def prepare(self, crop):
        return COLOURS[np.asarray(crop).mean(axis=(0, 1)).argmax()]

    def start(self, requests, rows, steps):
        self.seen = [request.pixels for request in requests]
        return super().start(requests, rows, steps)

    def ask(self, turns):
        tokens = [TOKENIZER(f" {self.seen[turn.crop]}").input_ids[0] for turn in turns]
        return 30 * torch.eye(len(TOKENIZER))[tokens]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A red, a green and a blue image. Each has a large box and a small one, and the first has a crowd."""
    folder = tmp_path_factory.mktemp("colours")
    content = coco(3, objects=2, names=["cup"])
    for item in content["annotations"]:
        item["bbox"] = [2, 2, 8, 8] if item["id"] % 2 else [2, 2, 60, 44]
    crowd = {"id": 99, "image_id": 0, "category_id": 0, "bbox": [5, 5, 50, 40], "iscrowd": 1}
    content["annotations"].insert(0, crowd)
    for number, colour in enumerate(COLOURS):
        write(folder / f"{number}.jpg", image_bytes(Image.new("RGB", (64, 48), colour)))
    return write(folder / "annotations.json", content)


@pytest.fixture(scope="module")
def settings(tiny):
    captioner = "captioner=tests.pipeline.test_descriptions:ColourReader"
    return [*tiny, captioner, "captions_per_object=1", f"questions=[{json.dumps(ASK)}]"]


@pytest.fixture(scope="module")
def finished(dataset, settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, run(dataset, out, settings)


def test_descriptions_reach_the_table_the_shards_and_the_report(finished, tiny_clip):
    out, manifest = finished
    rows = caption_rows(out)
    assert [row["descriptions"] for row in rows] == [["red cup"], [], ["green cup"], [], ["blue cup"], []]
    assert rows[0]["negatives"] == ["green cup", "blue cup"]
    sample = samples(out, manifest)[0]
    crowd, large, small = sample.record.objects
    assert crowd.crowd and not crowd.captions and small.captions == ["cup on a table."]
    assert (large.descriptions, large.negatives) == (["red cup"], ["green cup", "blue cup"])

    model = open_clip.create_model(f"local-dir:{tiny_clip}").eval()
    expected = model.encode_text(open_clip.tokenize(described_phrases(sample.record)), normalize=True)
    np.testing.assert_allclose(sample.embeddings[2:], expected.detach(), atol=ROUNDING)
    assert "descriptions: 3, of 3 objects; negatives: 6" in summarise(Store(out), manifest)
    page = shards_page(Store(out), manifest)
    assert "<b>red cup</b>" in page and "green cup, blue cup" in page


def test_descriptions_alone_are_the_same(finished, dataset, settings, tmp_path):
    run(dataset, tmp_path, [*settings, "captions_per_object=0"])
    assert caption_rows(tmp_path) == [row | {"captions": []} for row in caption_rows(finished[0])]


def test_a_lost_table_is_rebuilt_with_its_descriptions(finished, dataset, settings, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    (copy / "captions" / "000000.parquet").unlink()
    assert run(dataset, copy, settings).files == finished[1].files


@pytest.fixture
def earlier(dataset, settings, tmp_path):
    """An output as ovdkit 0.2 left it: without crowds, the two columns and the later settings."""
    out = Store(tmp_path / "earlier")
    with mock.patch.object(job, "make_plan", lambda spec, *_, **__: make_plan(spec, True, keep_crowds=False)):
        run(dataset, out.root, [*settings, "questions=[]"])
    manifest = read_manifest(out)
    for path in (tmp_path / "earlier" / "captions").iterdir():
        pq.write_table(pq.read_table(path).drop_columns(["descriptions", "negatives"]), path)
        manifest.files[f"captions/{path.name}"] = out.file_info(f"captions/{path.name}")
    for key in ("questions", "subject", "merge_patches"):
        del manifest.settings[key]
    write_manifest(out, manifest)
    return out


def test_an_earlier_output_counts_as_finished(earlier, dataset, settings):
    runner = InlineRunner()
    run(dataset, earlier.root, settings[:-1], runner)
    assert runner.ran == []
    with pytest.raises(UserError, match="--captions-from"):
        run(dataset, earlier.root, settings)


def test_an_earlier_output_gains_descriptions_and_keeps_its_captions(
    finished, earlier, dataset, settings, tmp_path
):
    with mock.patch.object(Sampler, "_round", side_effect=AssertionError("captioned again")):
        manifest = run(dataset, tmp_path / "new", settings, captions_from=earlier)
    assert manifest.files == finished[1].files
    assert "intact" in verify_output(earlier)
