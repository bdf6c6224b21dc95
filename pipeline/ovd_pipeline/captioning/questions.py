"""The questions that each crop is asked, and how an answer becomes descriptions and negatives."""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from ovd_manifests.settings import Settings
from ovd_pipeline.captioning.kinds import labels_of

Text = Annotated[str, Meta(max_length=300)]


class Question(Settings, frozen=True, kw_only=True):
    """`{name}` stands for the object's name. The choices must rule each other out."""

    ask: Text
    answer: Text  # how the captioner's answer is begun, up to the choice
    choices: Annotated[list[Text], Meta(min_length=2, max_length=100)]  # "wooden/wood" is one, spelt two ways
    phrase: Text = "{choice} {name}"  # as stored, with a choice's first spelling
    alike: list[list[str]] = []  # choices that people confuse: while one is likely, none is a negative
    only: list[str] = []  # names, or the kinds in kinds.py; empty for all
    never: list[str] = []
    sure: Annotated[float, Meta(ge=0.5, le=1)] = 0.6  # a choice with more of the probability is true
    unlikely: Annotated[float, Meta(ge=0, lt=0.5)] = 0.003  # one with less is false
    min_side: Annotated[float, Meta(ge=0)] = 32  # pixels; a box of less area than this square is not asked

    def __post_init__(self) -> None:
        if "{choice}" not in self.phrase:
            raise ValueError("a question's phrase needs {choice}")
        spellings = self.spellings()
        if "" in spellings or len(spellings) != sum(choice.count("/") + 1 for choice in self.choices):
            raise ValueError("a question's choices must all differ, and none may be blank")
        if unknown := {word for group in self.alike for word in group} - set(spellings.values()):
            raise ValueError(f"'{min(unknown)}' is under alike, but is not the first spelling of a choice")

    def spellings(self) -> dict[str, str]:
        """From each spelling, in lower case, to the first of its choice."""
        choices = [[" ".join(word.split()) for word in choice.split("/")] for choice in self.choices]
        return {word.casefold(): words[0] for words in choices for word in words}

    def suits(self, name: str) -> bool:
        """Not if the name gives the answer: nothing is gained by "white black pawn" or "orange orange"."""
        labels = labels_of(name)
        words = " {} ".format(" ".join(re.findall(r"\w+", name.casefold())))
        if self.only and labels.isdisjoint(map(str.casefold, self.only)):
            return False
        is_answered = any(f" {spelling} " in words for spelling in self.spellings())
        return not is_answered and labels.isdisjoint(map(str.casefold, self.never))

    def verdict(
        self, name: str, shares: Mapping[str, float], doubts: Mapping[str, float]
    ) -> tuple[list[str], list[str]]:
        """The true and the false phrases. A choice's probability is its share, and at most its doubt more."""
        true = [choice for choice, share in shares.items() if share > self.sure]
        likely = {choice for choice, share in shares.items() if share + doubts[choice] >= self.unlikely}
        for group in self.alike:
            if not set(true).isdisjoint(group):
                likely.update(group)
        false = [choice for choice in shares if choice not in likely]
        return [self.phrase_for(name, each) for each in true], [self.phrase_for(name, each) for each in false]

    def phrase_for(self, name: str, choice: str) -> str:
        return fill(self.phrase, name=name, choice=choice)


def fill(template: str, **values: str) -> str:
    """Like `format`, but other braces are text, in the template and in the values."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


COLOURS = [
    *("black", "white", "gray/grey", "brown", "red", "orange"),
    *("yellow", "green", "blue", "purple", "pink", "silver"),
]
MATERIALS = [
    *("wooden/wood", "metal/steel/stainless/iron/aluminum/brass", "plastic", "glass", "leather"),
    *("ceramic/porcelain", "paper/cardboard", "fabric/cloth/cotton/wool", "stone/concrete/brick"),
]
COLOUR = Question(
    ask="What color is the {name}?",
    answer="The {name} is",
    choices=COLOURS,
    alike=[["gray", "silver"]],
    never=["people"],
)
MATERIAL = Question(
    ask="What material is the {name} made of?",
    answer="The {name} is made of",
    choices=MATERIALS,
    never=["people", "animals", "food"],
    sure=0.7,
    unlikely=0.005,
)
CLOTHES = Question(
    ask="What color is the {name}'s shirt?",
    answer="The shirt is",
    choices=COLOURS[:-1],
    phrase="{name} wearing {choice}",
    only=["people"],
    sure=0.7,
    min_side=64,
)
POSTURE = Question(
    ask="What is the {name} doing?",
    answer="The {name} is",
    choices=["standing", "sitting/seated", "lying/laying"],
    only=["people", "animals"],
    sure=0.8,
    min_side=64,
)
# docs/captions.md has how often these agree with people, and the kinds of question that failed.
QUESTIONS = (COLOUR, MATERIAL, CLOTHES, POSTURE)
