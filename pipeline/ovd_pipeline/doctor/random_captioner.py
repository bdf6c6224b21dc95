"""A captioner of the default one's shape, with random weights and a vocabulary of made-up words."""

import re
from itertools import islice, product
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

VOCABULARY = 49_280
SIDE = 512
SPECIAL = ["<end_of_utterance>", "<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = (
    "<|im_start|>{% for m in messages %}User:"
    "{% for c in m['content'] %}{{ c.get('text', '<image>') }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}Assistant:"
)
FULL_STOP_LOGIT = 2.8  # among random logits, this ends a sample at about one step in twelve


def random_processor(text: str) -> Any:
    """Each word of `text` is one token, as most would be for the real tokenizer."""
    space = "\u0120"  # as byte-level tokenizers spell it
    known = [prefix + word for word in re.findall(r"[A-Za-z]+", text) for prefix in ("", space)]
    tokens = list(dict.fromkeys([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *known]))
    syllables = ["".join(each) for each in product("bcdfghklmnprstvz", "aeiou")]
    made_up = (f"{space}{''.join(each)}x" for each in product(syllables, repeat=3))
    tokens += islice(made_up, VOCABULARY - len(tokens))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], pad_token=SPECIAL[0]
    )
    size = {"longest_edge": SIDE}
    images = hf.Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=TEMPLATE)


def random_model(processor: Any, vision_layers: int, text_layers: int, device: torch.device) -> Any:
    config = hf.Idefics3Config(
        vision_config={
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "num_hidden_layers": vision_layers,
            "image_size": SIDE,
            "patch_size": 16,
        },
        text_config={
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "num_hidden_layers": text_layers,
            "vocab_size": VOCABULARY,
        },
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=0,
        scale_factor=4,
    )
    torch.manual_seed(0)
    with device:
        model = hf.Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
        full_stop = processor.tokenizer.convert_tokens_to_ids(".")
        model.lm_head.bias = nn.Parameter(torch.zeros(VOCABULARY), requires_grad=False)
    model.lm_head.weight[full_stop] = 0
    model.lm_head.bias[full_stop] = FULL_STOP_LOGIT
    model.generation_config.eos_token_id = 0
    return model
