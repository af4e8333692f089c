"""Concepts from words over a folder of photographs, beside transformers' own pipeline.

    python benchmarks/extraction.py [PICTURES]

Both sides ask the same model the same question of the juice bottles. Loading is not timed. The
pipeline embeds its prompts again for each picture, so a careful loop that does that once is shown
too, in both precisions.
"""

import sys
import time

import torch
import transformers
from common import DATA, show
from PIL import Image

import mlnood
from mlnood import nn
from mlnood.nn.words import DEFAULT_MODEL

FRUITS = ["cherries", "oranges", "bananas"]
PROMPT = "a bottle with a picture of {}"


def ours(paths):
    rules = mlnood.Rules.parse(f"concept fruit: {{{', '.join(FRUITS)}}}")
    network = nn.from_words(rules, {"fruit": {"prompt": PROMPT}})

    def run():
        outputs = nn.collect(network, nn.ImageFiles(paths, network.prepare), batch_size=32)
        return outputs["fruit_logits"].argmax(1).tolist()

    return run


def pipeline(paths, dtype):
    classify = transformers.pipeline("zero-shot-image-classification", DEFAULT_MODEL, dtype=dtype)

    def run():
        found = classify(list(map(str, paths)), candidate_labels=FRUITS, hypothesis_template=PROMPT)
        return [FRUITS.index(ranking[0]["label"]) for ranking in found]

    return run


@torch.inference_mode()
def loop(paths, dtype):
    model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL)
    texts = [PROMPT.format(fruit) for fruit in FRUITS]
    tokens = processor(text=texts, padding="max_length", return_tensors="pt")
    words = torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output)

    @torch.inference_mode()
    def run():
        decisions = []
        for start in range(0, len(paths), 8):
            pictures = [Image.open(path) for path in paths[start : start + 8]]
            pixels = processor(images=pictures, return_tensors="pt")["pixel_values"].to(dtype)
            features = model.get_image_features(pixels).pooler_output
            decisions += (features @ words.T).argmax(1).tolist()
        return decisions

    return run


def main(count=96):
    paths = sorted(DATA.glob("bottles/train/good/*.jpg"))[:count]
    if not paths:
        print(f"skipped: no photographs in {DATA / 'bottles'}; set MLNOOD_DATA")
        return
    contenders = {
        "pipeline": lambda: pipeline(paths, torch.float32),
        "pipeline, bfloat16": lambda: pipeline(paths, torch.bfloat16),
        "loop": lambda: loop(paths, torch.float32),
        "loop, bfloat16": lambda: loop(paths, torch.bfloat16),
        "mlnood": lambda: ours(paths),
    }
    records, first = [], None
    for name, load in contenders.items():
        run = load()
        wall, cpu = time.perf_counter(), time.process_time()
        decisions = run()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        first = first or decisions
        records.append(
            {
                "method": name,
                "ms a picture": 1000 * wall / len(paths),
                "CPU ms": 1000 * cpu / len(paths),
                "as the pipeline decides": sum(
                    a == b for a, b in zip(decisions, first, strict=True)
                ),
            }
        )
    show(f"{len(paths)} photographs, {torch.get_num_threads()} threads", records, ".0f")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
