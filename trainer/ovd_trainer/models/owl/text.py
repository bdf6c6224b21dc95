"""OWL's text side. It embeds labels itself, and notes in a query what training has taught about it."""

import re
from collections.abc import Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ovd_corpus.names import folded
from ovd_corpus.owl_files import owl_folder
from ovd_corpus.owl_text import MOST_TOKENS
from ovd_manifests.manifest import ModelRef
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.data.shard_set import ShardSet
from ovd_trainer.models.owl.words import describing_words, learnable_words, split_words
from ovd_trainer.models.text import Lesson, TextSide
from ovd_trainer.recipe import InferenceSettings, OwlSettings

TEMPLATE = "a photo of a {}."  # as accurate as the seven of OWL's authors
MOST_TEMPLATED_WORDS = 5  # a longer text is a sentence of its own
KEPT_LABELS = 200_000  # embeddings remembered between steps
SEARCHED_IMAGES = 20_000  # for the words of descriptions
COMMONEST = 100  # classes whose best pretrained logit the patch head reads
UNTRAINED = -1
GRADE = re.compile(r"(\ba)?[+#-]{0,3}$")  # endings that are no article or punctuation: "vitamin A", "B+"


class Queries(NamedTuple):
    """The columns of the tensor that `OwlText.queries` gives."""

    texts: Tensor  # [queries, width]: the whole query's
    names: Tensor  # [queries, width]: that of the trained class that it asks for, or the same again
    lessons: Tensor  # int64 [queries]: the lesson that taught the query's class, or UNTRAINED
    classes: Tensor  # int64 [queries]: the class's row in that lesson
    words: Tensor  # [queries, every lesson's words]: 1 for each that the query says of its object

    @staticmethod
    def unpack(rows: Tensor, width: int) -> "Queries":
        texts, names, taught, words = rows.tensor_split([width, 2 * width, 2 * width + 2], dim=1)
        return Queries(texts, names, taught[:, 0].long(), taught[:, 1].long(), words)


class TrainedClass(NamedTuple):
    name: str
    lesson: int
    row: int


def plan_lesson(shards: ShardSet, settings: OwlSettings) -> Lesson:
    classes = {each.name: row for row, each in enumerate(shards.classes) if each.object_count}
    by_count = sorted(classes, key=lambda name: -shards.classes[classes[name]].object_count)
    samples = islice(shards.read(0, shards.images), SEARCHED_IMAGES if settings.describe else 0)
    words = learnable_words(item for sample in samples for item in sample.record.objects)
    return Lesson(classes, by_count[:COMMONEST], words, settings.tune)


class OwlText(TextSide):
    def __init__(self, reference: ModelRef, settings: InferenceSettings, lessons: Sequence[Lesson]) -> None:
        super().__init__(reference, settings)
        self.lessons = lessons
        taught = [
            TrainedClass(name, number, row)
            for number, lesson in enumerate(lessons)
            for name, row in lesson.classes.items()
        ]
        # Of two lessons that taught a class, the later one counts.
        self._classes = {_key(each.name): each for each in taught}
        self._exact = {each.name: each for each in taught}  # "m" and "M" have one key
        self._first_words = [0, *accumulate(len(lesson.words) for lesson in lessons)]
        self._general_words = {
            word.text: self._word_columns(number)[word.text]
            for number, lesson in enumerate(lessons)
            for word in lesson.words
            if word.is_general
        }
        self._labels: dict[str, np.ndarray] = {}

    @property
    def folder(self) -> Path:
        return owl_folder(*self.location)

    def mean_prompts(self, names: Sequence[str]) -> np.ndarray:
        return self.encoder.encode([_prompt(name) for name in names])

    def own_prompts(self, shards: ShardSet) -> np.ndarray:
        names = [each.name for each in shards.classes]
        prompts = self.mean_prompts(names).astype(np.float16)
        self._labels.update(zip(names, prompts, strict=True))
        return prompts[:, None]

    def embed_labels(self, vocabulary: Vocabulary) -> None:
        if len(self._labels) > KEPT_LABELS:
            self._labels.clear()
        if new := [text for text in vocabulary.texts if text not in self._labels]:
            self._labels.update(zip(new, self.mean_prompts(new).astype(np.float16), strict=True))
        vocabulary.embeddings = torch.from_numpy(np.stack([self._labels[text] for text in vocabulary.texts]))

    def class_queries(self, shards: ShardSet) -> Tensor:
        return self.queries([each.name for each in shards.classes])

    def queries(self, names: Sequence[str]) -> Tensor:
        """See `Queries`."""
        texts = []
        nouns = []
        taught = torch.zeros(len(names), 2)
        words = torch.zeros(len(names), self._first_words[-1])
        for number, name in enumerate(names):
            trained, columns = self._read(name)
            nouns.append(trained.name if trained else name)
            texts.append(name if columns else nouns[-1])
            taught[number] = torch.tensor((trained.lesson, trained.row) if trained else (UNTRAINED, 0))
            words[number, columns] = 1
        vectors = torch.from_numpy(self.mean_prompts([*texts, *nouns]))
        return torch.cat([*vectors.tensor_split(2), taught, words], dim=1)

    def meaning(self, query: str) -> tuple[str, bool]:
        trained, columns = self._read(query)
        return trained.name if trained else query, bool(columns)

    def _read(self, query: str) -> tuple[TrainedClass | None, list[int]]:
        """The trained class that a query asks for, and the columns of its describing words.

        A class is meant only if every word before its name is a learnt one, so "hot dog" is no dog.
        """
        if trained := self._exact.get(query) or self._named(query):
            return trained, []
        words = split_words(query)
        for start in range(min(len(words), MOST_TOKENS)):  # a longer query is refused when it is embedded
            if trained := self._named(" ".join(words[start:])):
                known = self._general_words | self._word_columns(trained.lesson)
                before = set(words[:start]) - {"and"}
                if before <= known.keys():
                    return trained, [known[word] for word in before]
        return None, [self._general_words[word] for word in describing_words(query, self._general_words)]

    def _named(self, text: str) -> TrainedClass | None:
        key = _key(text)
        spellings = (key, key.removesuffix("s"), f"{key}s")
        return next((self._classes[each] for each in spellings if each in self._classes), None)

    def _word_columns(self, lesson: int) -> dict[str, int]:
        return {
            word.text: column
            for column, word in enumerate(self.lessons[lesson].words, self._first_words[lesson])
        }


def _key(name: str) -> str:
    """Equal for the ways in which people type one name."""
    grade = GRADE.search(folded(name).strip())
    assert grade  # the pattern also matches an empty ending
    return "".join([*split_words(name), grade[0]]) or name


def _prompt(text: str) -> str:
    words = text.split()
    if len(words) > MOST_TEMPLATED_WORDS or text.casefold().startswith(("a ", "an ", "the ")):
        return text
    return TEMPLATE.format(text)
