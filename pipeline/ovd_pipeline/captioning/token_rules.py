"""A tokenizer's tokens by what they do to a caption: which may begin one, which end one, which are barred."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ovd_pipeline.captioning.phrases import ends_sentence, has_number, is_weed, may_open
from ovd_pipeline.captioning.settings import CaptionSettings


class TokenRules:
    def __init__(self, tokenizer: Any, end_tokens: Sequence[int], settings: CaptionSettings) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self.size = len(tokenizer)
        # Decoded after a word, since some tokenizers drop the space that a text begins with.
        self._anchor = tokenizer("a", add_special_tokens=False).input_ids
        self._anchor_length = len(self._tokenizer.decode(self._anchor))
        texts = self.texts = [self.decode([token]) for token in range(self.size)]
        self._is_end = np.isin(np.arange(self.size), end_tokens)
        self._is_break = np.array([not text or "\n" in text for text in texts]) & ~self._is_end
        may_close = np.array([bool(re.search(r"[.!?\"\u201d)]", text)) for text in texts])
        self.may_end = may_close | self._is_end | self._is_break

        self.words = {token: text[1:] for token, text in enumerate(texts) if re.fullmatch(" [a-z]{3,}", text)}
        # Many tokenizers begin a number with a lone space. Free syntax needs both, to write "mp3 player".
        numbers = [settings.prefix != "contains" and (text == " " or has_number(text)) for text in texts]
        self.barred = [
            token for token, text in enumerate(texts) if settings.weed and (is_weed(text) or numbers[token])
        ]
        self._barred = frozenset(self.barred) if settings.prefix == "contains" else frozenset()
        after_name = settings.prefix == "name"
        cannot_open = [token for token, text in enumerate(texts) if not may_open(text, after_name)]
        self._masks = [
            torch.tensor(each, dtype=torch.long) for each in (self.barred, self.barred + cannot_open)
        ]

    def decode(self, tokens: list[int]) -> str:
        """The text that these tokens add, without special tokens."""
        return self._tokenizer.decode(self._anchor + tokens)[self._anchor_length :]

    def spared_for(self, name: str) -> list[int]:
        """The barred tokens that a caption needs after all, if it must contain a name such as "letter"."""
        if not self._barred:
            return []
        forms = [f"{space}{case}" for space in ("", " ") for case in (name, name.lower(), name.capitalize())]
        forms += [f"{form}s" for form in forms] + [form.removesuffix("s") for form in forms]
        encodings = self._tokenizer.encode_batch(forms, add_special_tokens=False)
        return sorted(self._barred.intersection(token for each in encodings for token in each.ids))

    def restrict(
        self, logits: torch.Tensor, is_first: bool, spared: Sequence[list[int]] = ()
    ) -> torch.Tensor:
        """Rule out, in place, the tokens that may not come next. `spared` has each row's exceptions."""
        mask = self._masks[is_first]
        if mask.device != logits.device or logits.shape[1] < self.size:
            mask = self._masks[is_first] = mask[mask < logits.shape[1]].to(logits.device)
        logits = logits[:, : self.size]
        if not any(spared):
            return logits.index_fill_(1, mask, -math.inf)
        rows = [row for row, tokens in enumerate(spared) for _ in tokens]
        columns = [token for tokens in spared for token in tokens]
        kept = logits[rows, columns]
        logits.index_fill_(1, mask, -math.inf)[rows, columns] = kept
        return logits

    def text_if_ended(self, tokens: list[int]) -> str | None:
        """None while a sample goes on, and empty if it broke off."""
        if self._is_break[tokens[-1]]:
            return ""
        if self._is_end[tokens[-1]]:
            return self.decode(tokens[:-1]).rstrip()
        text = self.decode(tokens).rstrip()
        return text if ends_sentence(text) else None
