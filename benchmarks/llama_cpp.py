"""The default captioner under llama.cpp's server, with its 16 captions as parallel sequences."""

import base64
import io
import json
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import torch

from benchmarks.own_crop import Item
from ovd_pipeline.captioning.phrases import answer_opening
from ovd_pipeline.captioning.pretrained import Pretrained
from ovd_pipeline.captioning.settings import CaptionSettings

SERVER = "llama-server"
CROPS_AT_ONCE = 2
Kind = gguf.GGMLQuantizationType


def _save(writer: gguf.GGUFWriter, tensors: dict[str, torch.Tensor], kind: Kind) -> None:
    for name, tensor in tensors.items():
        own = kind if tensor.ndim == 2 and "position" not in name else Kind.F32
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _renamed(weights: dict[str, torch.Tensor], architecture: gguf.MODEL_ARCH) -> dict[str, torch.Tensor]:
    names = gguf.get_tensor_name_map(architecture, 64)
    return {names.get_name(key, (".weight", ".bias")): tensor for key, tensor in weights.items()}


def write_language_model(plain: Pretrained, path: Path, kind: Kind) -> None:
    config = plain.model.config.text_config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = plain.tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    added = plain.tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens]
    )
    merges = json.loads(plain.tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(plain.end_tokens[0])
    writer.add_add_bos_token(False)
    weights = plain.model.model.text_model.state_dict(prefix="model.") | {
        "lm_head.weight": plain.model.lm_head.weight.detach()
    }
    for key in filter(re.compile("[qk]_proj").search, weights):  # llama.cpp rotates neighbouring channels
        weights[key] = weights[key].unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    _save(writer, _renamed(weights, gguf.MODEL_ARCH.LLAMA), kind)


def write_vision_model(plain: Pretrained, path: Path, kind: Kind) -> None:
    whole = plain.model.config
    writer = gguf.GGUFWriter(path, "clip")
    config = whole.vision_config
    images = plain.processor.image_processor
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(whole.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(whole.scale_factor)
    writer.add_vision_image_size(config.image_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_block_count(config.num_hidden_layers)
    writer.add_vision_head_count(config.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(config.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(list(images.image_mean))
    writer.add_vision_image_std(list(images.image_std))
    weights = {
        key: value for key, value in plain.model.state_dict().items() if re.search("vision|connector", key)
    }
    _save(writer, _renamed(weights, gguf.MODEL_ARCH.MMPROJ), kind)


@contextmanager
def running(plain: Pretrained, kind: str, slots: int, *options: str) -> Iterator[str]:
    """The address of a server on loopback, with weights of this GGUF type."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    with TemporaryDirectory() as folder:
        write_language_model(plain, Path(folder, "text.gguf"), Kind[kind])
        write_vision_model(plain, Path(folder, "vision.gguf"), Kind[kind])
        Path(folder, "chat.jinja").write_text(plain.processor.chat_template)
        command = (
            f"{SERVER} -m text.gguf --mmproj vision.gguf --chat-template-file chat.jinja --offline "
            f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -np {slots} -c {128 * slots} "
            "--kv-unified --cache-ram 0 --no-warmup --log-disable"
        )
        with subprocess.Popen([*command.split(), *options], cwd=folder) as server:
            try:
                while server.poll() is None:
                    time.sleep(0.5)
                    with suppress(OSError):  # until it has loaded
                        _ask(f"{address}/health")
                        break
                yield address
            finally:
                server.kill()


def _ask(url: str, request: dict | None = None) -> dict:
    body = request and json.dumps(request).encode()
    sent = Request(url, body, {"Content-Type": "application/json"})
    return json.load(build_opener(ProxyHandler({})).open(sent))


@contextmanager
def served(
    plain: Pretrained, barred: list[int], kind: str
) -> Iterator[Callable[[list[Item]], list[list[str]]]]:
    """A function that captions items through the server's own interface, which is its fastest."""
    settings = CaptionSettings()
    side = plain.model.config.vision_config.image_size

    def caption(item: Item) -> list[str]:
        item.crop().resize((side, side)).save(picture := io.BytesIO(), "BMP")
        text = plain.template.replace("<image>", marker) + answer_opening(item.name)
        request = {
            "prompt": {
                "prompt_string": text,
                "multimodal_data": [base64.b64encode(picture.getvalue()).decode()],
            },
            "n_cmpl": settings.captions_per_object,
            "n_predict": settings.max_tokens,
            "stop": ["."],
            "logit_bias": [[token, False] for token in barred],
            "samplers": ["top_k", "temperature", "top_p"],
        } | {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p")}
        return [f"{item.name}{answer['content']}." for answer in _ask(f"{address}/completion", request)]

    slots = CROPS_AT_ONCE * settings.captions_per_object
    with running(plain, kind, slots) as address, ThreadPoolExecutor(CROPS_AT_ONCE) as clients:
        marker = _ask(f"{address}/props")["media_marker"]
        yield lambda items: list(clients.map(caption, items))
