"""Tiny random models of the other captioner families, saved with their processors."""

import string

import torch
import transformers as hf

from tests.tiny_models import WORDS, tiny_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def _template(image):
    return (
        "User:{% for c in messages[0]['content'] %}{{ c.get('text', '" + image + "') }}{% endfor %}<end>Bot:"
    )


def _save(folder, model_class, config, processor, end=None):
    torch.manual_seed(0)
    model = model_class(config)
    if end is not None:  # so that its samples end
        getattr(model, "text_decoder", model).get_output_embeddings().bias.data[end] = 3
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _clip_images():
    return hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


def _text(tokenizer, **more):
    return SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "initializer_range": 0.2} | more


def llava(folder, language_model="llama"):
    tokenizer = tiny_tokenizer(["<end>", "<pad>", "<image>"])
    processor = hf.LlavaProcessor(
        _clip_images(),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    config = hf.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=_text(tokenizer, model_type=language_model),
        image_token_index=2,
    )
    _save(folder, hf.LlavaForConditionalGeneration, config, processor)


def llava_mistral(folder):
    llava(folder, "mistral")


def qwen2_vl(folder):
    tokenizer = tiny_tokenizer(["<end>", "<pad>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"])
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 84 * 84})
    template = _template("<|vision_start|><|image_pad|>")
    processor = hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        text_config=_text(tokenizer, rope_parameters=rope, bos_token_id=0, eos_token_id=0),
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
    )
    _save(folder, hf.Qwen2VLForConditionalGeneration, config, processor)


def _word_pieces():
    pieces = [
        *string.ascii_lowercase,
        *(f"##{letter}" for letter in string.ascii_lowercase),
        *"().",
        *WORDS.split(),
    ]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, "[DEC]"]
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def blip(folder):
    tokenizer = _word_pieces()
    text = _text(tokenizer, bos_token_id=len(tokenizer) - 1, sep_token_id=3, encoder_hidden_size=32)
    processor = hf.BlipProcessor(hf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    config = hf.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.2)
    _save(folder, hf.BlipForConditionalGeneration, config, processor, end=3)


def git(folder):
    tokenizer = _word_pieces()
    config = hf.GitConfig(vision_config=VISION, **_text(tokenizer, bos_token_id=2, eos_token_id=3))
    _save(folder, hf.GitForCausalLM, config, hf.GitProcessor(_clip_images(), tokenizer), end=3)
