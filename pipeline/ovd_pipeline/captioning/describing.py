"""Descriptions and negatives from any captioner that can say how likely each next token of an answer is.

Nothing is sampled. Usually an answer's first token decides the choice. If it does not ("light" begins both
"light blue" and "light green"), the captioner is asked how the answer goes on from there.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ovd_pipeline.captioning.interface import Crop, Turn
from ovd_pipeline.captioning.questions import Question, fill
from ovd_pipeline.captioning.settings import CaptionSettings

# For each turn, the likeliest next tokens' texts and probabilities.
NextTokens = Callable[[Sequence[Turn]], list[list[tuple[str, float]]]]
MIN_ON_TOPIC = 0.5  # with less probability than this on its choices, a question does not suit the object
WORTH_FOLLOWING = 0.02
MAX_ANSWER_TOKENS = 12


@dataclass
class _Answer:
    """What is known so far of one crop's answer to one question."""

    crop: int
    name: str
    question: Question
    spellings: dict[str, str]
    beginnings: dict[str, set[str]]  # from each beginning of a spelling to the choices that have it
    found: Counter[str] = field(default_factory=Counter)  # each choice's probability
    doubts: Counter[str] = field(default_factory=Counter)  # how much more it may have

    def read(self, said: str, chance: float, tokens: list[tuple[str, float]]) -> list[tuple[str, float]]:
        """Count the tokens that may follow what was said, and give the longer answers to ask about."""
        undecided: list[tuple[str, float]] = []
        for token, probability in tokens:
            text = said + token
            weight = chance * probability
            begun = text.lstrip().casefold()
            if not begun:
                continue
            possible = self.beginnings.get(begun)
            if begun in self.spellings and len(self.beginnings[begun]) == 1:
                self._add(self.found, {self.spellings[begun]}, weight)
            elif possible and weight >= WORTH_FOLLOWING:
                undecided.append((text, weight))
            elif possible:
                self._add(self.doubts, possible, weight)
            elif (whole := said.lstrip().casefold()) in self.spellings and not token[:1].isalnum():
                self._add(self.found, {self.spellings[whole]}, weight)
        unlisted = min((probability for _, probability in tokens), default=1.0)
        unlisted = min(unlisted, max(0.0, 1 - sum(probability for _, probability in tokens)))
        self.leave_open(said, chance * unlisted)
        return undecided

    def leave_open(self, said: str, weight: float) -> None:
        begun = said.lstrip().casefold()
        self._add(self.doubts, self.beginnings.get(begun, set()), weight)

    def phrases(self) -> tuple[list[str], list[str]]:
        total, choices = self.found.total(), dict.fromkeys(self.spellings.values())
        if total < MIN_ON_TOPIC:
            return [], []
        shares = {choice: self.found[choice] / total for choice in choices}
        return self.question.verdict(self.name, shares, {each: self.doubts[each] / total for each in choices})

    @staticmethod
    def _add(counts: Counter[str], choices: set[str], weight: float) -> None:
        counts.update(dict.fromkeys(choices, weight))


def _beginnings_of(spellings: dict[str, str]) -> dict[str, set[str]]:
    beginnings = defaultdict(set)
    for word, choice in spellings.items():
        for length in range(len(word) + 1):
            beginnings[word[:length]].add(choice)
    return dict(beginnings)


class Describer:
    def __init__(self, settings: CaptionSettings) -> None:
        self.settings = settings
        self.spellings = [question.spellings() for question in settings.questions]
        self.beginnings = list(map(_beginnings_of, self.spellings))
        self._suited: dict[str, list[int]] = {}

    def questions_for(self, crop: Crop) -> list[int]:
        """The numbers of the questions that suit its name and size."""
        questions = self.settings.questions
        if crop.name not in self._suited:
            self._suited[crop.name] = [at for at, each in enumerate(questions) if each.suits(crop.name)]
        return [at for at in self._suited[crop.name] if crop.area >= questions[at].min_side ** 2]

    def describe(self, crops: Sequence[Crop], next_tokens: NextTokens) -> list[tuple[list[str], list[str]]]:
        """Each crop's descriptions and negatives."""
        answers = [
            _Answer(number, crop.name, self.settings.questions[at], self.spellings[at], self.beginnings[at])
            for number, crop in enumerate(crops)
            for at in self.questions_for(crop)
        ]
        waiting = [(answer, "", 1.0) for answer in answers]
        for _ in range(MAX_ANSWER_TOKENS):
            if not waiting:
                break
            replies = next_tokens([self._turn(answer, said) for answer, said, _ in waiting])
            waiting = [
                (answer, *longer)
                for (answer, said, chance), tokens in zip(waiting, replies, strict=True)
                for longer in answer.read(said, chance, tokens)
            ]
        for answer, said, chance in waiting:
            answer.leave_open(said, chance)

        results: list[tuple[list[str], list[str]]] = [([], []) for _ in crops]
        for answer in answers:
            for kept, phrases in zip(results[answer.crop], answer.phrases(), strict=True):
                kept += [phrase for phrase in phrases if phrase not in kept]
        return [(true, [phrase for phrase in false if phrase not in true]) for true, false in results]

    def _turn(self, answer: _Answer, said: str) -> Turn:
        question = answer.question
        name = answer.name
        opening = f" {fill(question.answer, name=name).strip()}".rstrip() + said
        return Turn(answer.crop, self.settings.in_context(fill(question.ask, name=name)), opening)
