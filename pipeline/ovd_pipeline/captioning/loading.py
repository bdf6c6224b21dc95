"""From the `captioner` setting to the class that runs it."""

import runpy

import torch

from ovd_corpus.fast_paths import FastPaths
from ovd_corpus.hardware import choose_dtype, fastest_dtype
from ovd_corpus.int8 import has_int8
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import ModelRef
from ovd_pipeline.captioning.chat import ChatCaptioner, can_share_prompt
from ovd_pipeline.captioning.files import SMOLVLM, STYLE_CONFIG, captioner_folder, plugin_parts
from ovd_pipeline.captioning.interface import Captioner, Writer
from ovd_pipeline.captioning.local import LocalWriter
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.settings import CAPTIONER, CaptionSettings
from ovd_pipeline.captioning.smolvlm import SmolVLM
from ovd_pipeline.captioning.stepwise import Blip, Plain, Stepwise


def wants_int8(settings: CaptionSettings, device: torch.device) -> bool:
    """Unasked, only for the captioner whose accuracy in it has been measured."""
    is_possible = has_int8(device)
    if settings.precision == "int8" and not is_possible:
        raise UserError("precision=int8 runs only on processors with AVX2, and not on GPUs")
    is_measured = settings.precision == "auto" and settings.captioner == CAPTIONER
    return is_possible and (is_measured or settings.precision == "int8")


def captioner_dtype(settings: CaptionSettings, device: torch.device) -> torch.dtype:
    """Unasked, float16 is only for the captioner that is known to stay within its range."""
    choose = fastest_dtype if settings.captioner == CAPTIONER else choose_dtype
    return choose(device, "auto" if settings.precision == "int8" else settings.precision)


def load_writer(
    reference: ModelRef, settings: CaptionSettings, device: torch.device, paths: FastPaths
) -> Writer:
    captioner = load_captioner(reference, settings, device)
    if isinstance(captioner, Pretrained):
        precision = str(captioner.model.dtype).removeprefix("torch.")
        paths.facts["precision"] = "int8" if wants_int8(settings, device) else precision
    if isinstance(captioner, SmolVLM):
        paths.facts["merged patches"] = "used" if captioner.merges_patches else "off"
    return LocalWriter(captioner, settings)


def load_captioner(reference: ModelRef, settings: CaptionSettings, device: torch.device) -> Captioner:
    dtype = captioner_dtype(settings, device)
    captioner = _load(reference, settings, device, dtype)
    if wants_int8(settings, device) and not isinstance(captioner, SmolVLM):
        raise UserError(f"precision=int8 is for SmolVLM and Idefics3, not for '{settings.captioner}'")
    return captioner


def _load(
    reference: ModelRef, settings: CaptionSettings, device: torch.device, dtype: torch.dtype
) -> Captioner:
    if plugin := plugin_parts(reference.name):
        source, class_name = plugin
        module = settings.captioner.rpartition(":")[0]  # its name lets a module import its neighbours
        defined = runpy.run_path(str(source), run_name=None if module.endswith(".py") else module)
        if class_name not in defined:
            raise UserError(f"captioner '{settings.captioner}': {source} defines no {class_name}")
        return defined[class_name](settings, device, dtype)
    folder = captioner_folder(reference.name, reference.revision)
    if (folder / STYLE_CONFIG).is_file():
        from ovd_pipeline.captioning.style_captioner import StyleCaptioner  # imports open_clip, which is slow

        return StyleCaptioner(folder, settings.style, device, dtype)
    try:
        model, processor = load_model(folder, device, dtype)
    except (ValueError, ImportError) as error:
        raise UserError(
            f"captioner '{settings.captioner}' cannot be loaded: {str(error).strip()[:300]}"
        ) from None
    prompt = settings.in_context(settings.prompt)
    if model.config.model_type in SMOLVLM:
        in_int8 = wants_int8(settings, device)
        return SmolVLM(model, processor, prompt, in_int8, in_int8 and bool(settings.merge_patches))
    if can_share_prompt(model.config):
        return ChatCaptioner(model, processor, prompt)
    return {"blip": Blip, "git": Plain}.get(model.config.model_type, Stepwise)(model, processor, prompt)
