"""Tiny random models in the real file layouts, for tests and for benchmarks of everything but the models."""

import json
from pathlib import Path

import torch

from ovd_corpus.hardware import default_device, fastest_dtype

WORDS = (
    " red blue green small large old new wooden shiny soft round flat on near under beside holding table wall"
    " floor window street grass water light shadow corner field room cloth"
)
# How far a component of the tiny CLIP's embeddings may be off, in the precision that this machine uses.
ROUNDING = 1e-3 if fastest_dtype(default_device()) == torch.float32 else 1e-2


def write_tiny_clip(folder: Path, seed: int = 0) -> str:
    from open_clip import CLIP
    from safetensors.torch import save_file

    config = {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
    }
    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        save_file(CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


def tiny_tokenizer(special: list[str], words: str = WORDS):
    """Byte-level, so that it takes any name, with whole tokens for a few words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([words], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0], pad_token=special[1])


def write_tiny_captioner(folder: Path) -> str:
    """A SmolVLM that babbles a few of WORDS, depending on its image, and then stops."""
    import transformers as hf

    special = ["<end_of_utterance>", "<pad>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer = tiny_tokenizer(special)
    template = (
        "{% for m in messages %}User:{% for c in m['content'] %}{{ c.get('text', '<image>') }}{% endfor %}"
        "<end_of_utterance>{% endfor %}Assistant:"
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 32})
    hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.Idefics3Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        text_config=sizes
        | {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2},
        image_token_id=2,
        pad_token_id=1,
        scale_factor=2,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = hf.Idefics3ForConditionalGeneration(config)
        # A large constant in one feature of every state lets the head's weights on it act as a bias.
        model.model.text_model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[:, 0] = -3
        model.lm_head.weight[tokenizer(WORDS).input_ids, 0] = 0
        model.lm_head.weight[tokenizer(".").input_ids] = 0.4 * torch.eye(32)[0]
    model.generation_config.eos_token_id = 0
    model.save_pretrained(folder)
    return str(folder)


def write_tiny_owl(folder: Path, kind: str = "owlvit", seed: int = 0) -> str:
    """A detector for images of 96 pixels, whose tokenizer spells every word letter by letter."""
    import transformers as hf
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer(vocab={token: row for row, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    name = {"owlvit": "OwlViT", "owlv2": "Owlv2"}[kind]
    config = getattr(hf, f"{name}Config")(
        vision_config=sizes | {"image_size": 96, "patch_size": 16},
        text_config=sizes | ends | {"vocab_size": len(tokens), "max_position_embeddings": 32},
        projection_dim=64,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(hf, f"{name}ForObjectDetection")(config)
        heads = (module for key, module in model.named_modules() if "_head." in key)
        for layer in (each for each in heads if isinstance(each, torch.nn.Linear)):
            layer.reset_parameters()  # transformers' own start gives boxes and logits that are all saturated
        model.class_head.logit_shift.bias.fill_(-2)
    model.save_pretrained(folder)
    return str(folder)
