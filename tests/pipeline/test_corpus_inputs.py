import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovd_corpus.tagging import count_concepts
from ovd_manifests.errors import UserError
from ovd_manifests.privacy import locate
from ovd_pipeline.jobs.corpus import caption_files
from ovd_pipeline.jobs.corpus.caption_files import cut_into_pieces, read_captions
from ovd_pipeline.jobs.corpus.inputs import read_inputs
from ovd_pipeline.jobs.corpus.lists import read_list
from tests.pipeline.helpers import write

URL = "https://example.org/1.jpg"


def captions_of(path):
    return [caption for piece in cut_into_pieces(str(path)) for caption in read_captions(piece)]


@pytest.mark.parametrize(
    "content",
    [
        "street sign,3\ncaf\u00e9\ndog,7\n".encode(),
        "\ufeffStreet_Sign,3\r\n\r\n  CAFE\u0301 \r\ndog , 7\r\n,\r\n".encode(),
        "street  sign\t3\r\ncaf\u00e9\r\ndog\t7".encode("utf-16"),
        'sep=;\n# mine\nName;Count\n"street sign";3\ncaf\u00e9;\ndog;4\nDog;3.0\n'.encode(),
    ],
)
def test_lists_read_the_same_however_they_were_saved(tmp_path, content):
    assert read_list(str(write(tmp_path / "list", content))).mentions == {
        "street sign": 3,
        "caf\u00e9": 0,
        "dog": 7,
    }


def test_numbers_in_names_stay_and_lines_without_letters_are_counted(tmp_path):
    assert read_list(str(write(tmp_path / "list", "boeing 747\n---\n"))) == ({"boeing 747": 0}, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n \n", "no concepts"),
        (b"cat\ndog,puppy\n", "line 2"),
        (b"caf\xe9 au lait", "UTF-8"),
        (b"a" * 400, "line 1"),
    ],
)
def test_bad_lists(tmp_path, content, message):
    with pytest.raises(UserError, match=f"list.txt.*{message}"):
        read_list(str(write(tmp_path / "list.txt", content)))


@settings(max_examples=60)
@given(
    st.lists(st.text('ab \u00e9"', min_size=1, max_size=20).filter(str.strip), min_size=1, max_size=8),
    st.integers(1, 120),
    st.sampled_from(["", "\ufeff", "\n", "caption\turl\n", "\ufeffURL\tCaption\r\n"]),
    st.sampled_from(["\n", "\r\n", "\n\n", "\t\n"]),
)
def test_pieces_of_any_size_give_each_caption_once(tmp_path, monkeypatch, captions, size, start, end):
    monkeypatch.setattr(caption_files, "PIECE_BYTES", size)
    lines = [f"{URL}\t{text}" if "URL" in start else f"{text}\t{URL}" for text in captions]
    assert captions_of(write(tmp_path / "captions.tsv", start + end.join(lines))) == captions


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"", "holds no captions"),
        ("a.tsv", b"caption\turl\n", "holds no captions"),
        ("a.tsv", f"a dog,{URL}\n", "line 1: expected 2 columns"),
        ("a.tsv", f"a dog\t{URL}\n\na cat\t{URL}\t7\n", "line 3: expected 2 columns"),
        ("a.tsv", "17\ta dog\n", "line 1: expected a URL"),
        ("a.tsv", f"a dog\t{URL}\ncaf\xe9\t{URL}".encode("latin-1"), "line 2: not UTF-8"),
        ("a.tsv", f"a dog\t{URL}".encode("utf-16"), "UTF-16"),
        ("a.json", b"", "not valid JSON"),
        ("a.json", '{"annotations": [{"caption": "a dog"}, {"capt', "not valid JSON"),
        ("a.json", {"annotations": []}, "holds no captions"),
        ("a.json", {"annotations": [{"bbox": [1, 2, 3, 4]}]}, "annotation 1 has no caption"),
    ],
)
def test_bad_caption_files(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        captions_of(write(tmp_path / name, content))


@pytest.mark.parametrize("kind", ["json", "tsv"])
def test_mining_memory_does_not_grow_with_the_file(tmp_path, kind):
    def peak(count):
        row = {"caption": "a dog", "url": URL * 20}
        text = (
            json.dumps({"annotations": [row] * count}) if kind == "json" else f"a dog\t{URL * 20}\n" * count
        )
        (piece,) = cut_into_pieces(str(write(tmp_path / f"a.{kind}", "\ufeff" + text)))
        tracemalloc.start()
        assert count_concepts(read_captions(piece)) == {"dog": count}
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    count_concepts(["a dog"])  # loads the tagger
    assert peak(5000) < peak(500) + 100_000


def test_training_captions_are_found_and_validation_captions_are_not(tmp_path):
    for split in ("train", "val"):
        write(
            tmp_path / f"coco/annotations/captions_{split}2017.json", {"annotations": [{"caption": "a dog"}]}
        )
    for name in ("Train_GCC-training.tsv", "Validation_GCC-1.1.0-Validation.tsv"):
        write(tmp_path / "cc3m" / name, f"a cat\t{URL}")
    assert set(read_inputs(str(tmp_path)).captions) == {"captions_train2017.json", "Train_GCC-training.tsv"}
    assert not read_inputs(str(tmp_path / "nothing")).captions


def test_files_of_one_name_stay_apart(tmp_path):
    paths = [str(write(tmp_path / folder / "list.txt", folder)) for folder in ("cat", "dog", "dog")]
    names = list(read_inputs("none", lists=paths).lists)
    assert list(map(locate, names)) == paths[:2] and str(tmp_path) not in "".join(names)


@pytest.mark.parametrize(
    ("argument", "message"), [("demo", "no novel classes"), ("lvis_val", "lvis_v1_val.json")]
)
def test_exclude_needs_novel_names(argument, message):
    with pytest.raises(UserError, match=message):
        read_inputs("none", exclude=[argument])
