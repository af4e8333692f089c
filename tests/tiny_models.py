"""Hugging Face checkpoints with a few random weights, written to a folder."""

import json

import pytest

from mlnood.nn.batches import seeded

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2}
VISION = LAYERS | {"image_size": 16, "patch_size": 8, "initializer_range": 0.2}
WORDS = ["<pad>", "<end>", "a", "photo", "of", "something", "red", "blue", "stop", "parking"]
TEXT = LAYERS | {"vocab_size": len(WORDS) + 1, "max_position_embeddings": 8}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
BOTH = {"vision_config": VISION, "text_config": TEXT}

# The model's class, its configuration, and its image processor.
KINDS = {
    "vit": ("ViTForImageClassification", VISION, "ViT"),  # like most of ViT's, it has no pooler
    "dinov2": ("Dinov2Model", VISION, "ViT"),
    "dinov3": ("DINOv3ViTModel", VISION, "DINOv3ViT"),
    "mae": ("ViTMAEModel", VISION, "ViT"),
    "clip": ("CLIPModel", BOTH | {"projection_dim": 12}, "ViT"),
    "clip_classifier": ("CLIPForImageClassification", BOTH, "ViT"),
    "clip_vision": ("CLIPVisionModel", VISION, "ViT"),
    "siglip": ("SiglipModel", BOTH, "Siglip"),
    "naflex": ("Siglip2Model", BOTH, "Siglip2"),
}


def tiny_model(path, kind="vit", seed=0):
    transformers = pytest.importorskip("transformers")
    name, settings, processor = KINDS[kind]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers is too old for {name}")
    model_class = getattr(transformers, name)
    with seeded(seed):
        model_class(model_class.config_class(**settings)).save_pretrained(path)
    preprocessing = {
        "image_processor_type": f"{processor}ImageProcessor",
        "size": {"height": 16, "width": 16},
    }
    (path / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    if "text_config" in settings:
        tokenizer(transformers).save_pretrained(path)
    return path


def tokenizer(transformers):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: index for index, word in enumerate([*WORDS, "<unknown>"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
