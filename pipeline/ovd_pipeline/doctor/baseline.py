"""A captioner under transformers' own `generate`, for the doctor and the benchmarks to compare with."""

from collections.abc import Sequence

from PIL import Image

from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import Pretrained
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.captioning.token_rules import TokenRules


class Generate:
    """It stops at the same tokens, but keeps repeats and cut-off samples, never retries and asks nothing."""

    def __init__(self, plain: Pretrained, settings: CaptionSettings) -> None:
        self.plain = plain
        self.settings = settings
        self.rules = TokenRules(plain.tokenizer, plain.end_tokens, settings)

    def caption(
        self, names: Sequence[str], crops: Sequence[Image.Image], **options: object
    ) -> list[list[str]]:
        settings = self.settings
        plain = self.plain
        inputs = plain.processor(
            text=[plain.template + answer_opening(name) for name in names],
            images=[[crop] for crop in crops],
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(plain.model.device, plain.model.dtype)
        tokens = plain.model.generate(
            **inputs,
            **options,
            do_sample=True,
            num_return_sequences=settings.captions_per_object,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            max_new_tokens=settings.max_tokens,
            suppress_tokens=self.rules.barred,
            eos_token_id=[*plain.end_tokens, *plain.tokenizer(".", add_special_tokens=False).input_ids],
        )
        written = tokens[:, inputs.input_ids.shape[1] :].unflatten(0, (len(names), -1))
        return [
            [name + self.rules.decode(row) for row in rows]
            for name, rows in zip(names, written.tolist(), strict=True)
        ]
