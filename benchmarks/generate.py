"""The default captioner under transformers' own `generate`."""

from transformers import CompileConfig

from benchmarks.own_crop import Item
from ovd_corpus.hardware import choose_dtype, default_device
from ovd_pipeline.captioning.files import captioner_folder
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.settings import CaptionSettings
from ovd_pipeline.doctor import baseline

STATIC = {"cache_implementation": "static", "disable_compile": True}
COMPILED = {"cache_implementation": "static", "compile_config": CompileConfig()}
COMPILED["compile_config"]._compile_all_devices = True  # otherwise a processor is left uncompiled


class Generate(baseline.Generate):
    def __init__(self) -> None:
        settings = CaptionSettings()
        device = default_device()
        model, processor = load_model(captioner_folder(settings.captioner), device, choose_dtype(device))
        super().__init__(Pretrained(model, processor, settings.prompt), settings)

    def __call__(self, items: list[Item], **options: object) -> list[list[str]]:
        return self.caption([item.name for item in items], [item.crop() for item in items], **options)
