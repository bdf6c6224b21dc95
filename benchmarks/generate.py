"""The default captioner under transformers' own `generate`."""

from transformers import CompileConfig

from benchmarks.own_crop import Item
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_pipeline.captioning.files import captioner_folder
from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.captioning.token_rules import TokenRules

STATIC = {"cache_implementation": "static", "disable_compile": True}
COMPILED = {"cache_implementation": "static", "compile_config": CompileConfig()}
COMPILED["compile_config"]._compile_all_devices = True  # otherwise a processor is left uncompiled


class Generate:
    """It stops at the same tokens, but keeps repeats and cut-off samples, and never retries."""

    def __init__(self) -> None:
        self.settings = CaptionSettings()
        device = default_device()
        folder = captioner_folder(self.settings.captioner)
        self.plain = Pretrained(*load_model(folder, device, choose_dtype(device)), self.settings.prompt)
        self.plain.tokenizer.padding_side = "left"
        self.rules = TokenRules(self.plain.tokenizer, self.plain.end_tokens, self.settings)

    def __call__(self, items: list[Item], **options: object) -> list[list[str]]:
        settings = self.settings
        plain = self.plain
        count = self.settings.captions_per_object
        inputs = plain.processor(
            text=[plain.template + answer_opening(item.name) for item in items],
            images=[[item.crop()] for item in items],
            padding=True,
            return_tensors="pt",
        ).to(plain.model.device, plain.model.dtype)
        tokens = plain.model.generate(
            **inputs,
            **options,
            do_sample=True,
            num_return_sequences=count,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            max_new_tokens=settings.max_tokens,
            suppress_tokens=self.rules.barred,
            eos_token_id=[*plain.end_tokens, *plain.tokenizer(".", add_special_tokens=False).input_ids],
        )[:, inputs.input_ids.shape[1] :].view(len(items), count, -1)
        return [
            [item.name + self.rules.decode(row) for row in rows]
            for item, rows in zip(items, tokens.tolist(), strict=True)
        ]
