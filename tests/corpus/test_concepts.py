from open_clip import SimpleTokenizer
from timm.data import ImageNetInfo

from ovd_corpus.concepts import IMAGENET, imagenet_source, merge_sources, stand_in_sources
from ovd_corpus.names import concept_name
from ovd_corpus.word_lists import clip_words


def test_sources_are_merged_sorted_and_recorded():
    merged = merge_sources({"mine": {"dog": 2, "cat": 0}, "captions": {"dog": 5}})
    assert merged == [("cat", ["mine"], 0), ("dog", ["captions", "mine"], 7)]


def test_imagenet_names_are_those_that_timm_gives():
    descriptions = ImageNetInfo("imagenet-21k-goog").label_descriptions()
    assert set(imagenet_source()[IMAGENET]) == {concept_name(text.split(",")[0]) for text in descriptions}


def test_clip_words_are_the_tokenizers_whole_words():
    words = {token.removesuffix("</w>") for token in SimpleTokenizer().encoder if token.endswith("</w>")}
    assert set(clip_words()) == {
        word for word in words if word.isascii() and word.isalpha() and len(word) > 1
    }


def test_the_default_corpus_is_about_the_papers_size_and_holds_nouns():
    names = {concept.name for concept in merge_sources(imagenet_source() | stand_in_sources())}
    assert 27_000 <= len(names) <= 30_000
    assert {"tench", "sunset", "wildlife", "snowman", "toilet paper"} <= names
    assert not {"the", "quickly", "beautiful", "went", "dogs", "lol"} & names
