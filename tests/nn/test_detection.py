"""`mlnood extract` with an object detector: a tiny DETR with random weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from mlnood import MLN, Rules, detections
from mlnood.cli import main

transformers = pytest.importorskip("transformers")

RULES = Rules.parse("""domain box: detections
concept kind(box): {cat, dog}
kind(b) in {cat, dog} -> false @ 1
""")


@pytest.fixture
def detr(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        d_model=32,
        num_queries=3,
        id2label={0: "cat", 1: "dog"},
        **sizes,
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():  # every box is a dog in the middle, half as wide and high as the picture
        for layer in model.class_labels_classifier, model.bbox_predictor.layers[-1]:
            layer.weight.zero_()
            layer.bias.zero_()
        model.class_labels_classifier.bias[1] = np.log(3)
    model.save_pretrained("detr")
    (tmp_path / "detr/preprocessor_config.json").write_text(
        '{"image_processor_type": "DetrImageProcessor",'
        ' "size": {"shortest_edge": 32, "longest_edge": 64}}'
    )
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (80, 40), "red").save("photos/a.png")
    Image.new("L", (20, 60)).save("photos/b.jpg")


@pytest.mark.usefixtures("detr")
@pytest.mark.parametrize("file", ["boxes.csv", "boxes.parquet"])
def test_boxes_are_written_as_detections_reads_them(file):
    assert main(["extract", "detr", "photos", "photos/a.png", "-o", file]) == 0
    scenes = detections(file)
    assert scenes.images == ["photos/a.png", "photos/b.jpg"]
    assert scenes.boxes.size.tolist() == [[80, 40], [20, 60]]
    assert scenes.boxes.corners.tolist() == [[20, 10, 60, 30]] * 3 + [[5, 15, 15, 45]] * 3
    assert scenes.boxes.output(RULES.concept("kind")).values().tolist() == [1] * 6
    assert MLN(RULES).score(scenes).tolist() == pytest.approx([1.8, 1.8])

    assert main(["extract", "detr", "photos", "--min-score", "0.7", "-o", file]) == 0
    assert MLN(RULES).score(detections(file)).tolist() == [0, 0]


@pytest.mark.usefixtures("detr")
def test_what_does_not_go_with_boxes_is_refused(tmp_path, capsys):
    (tmp_path / "pets.rules").write_text("domain box: detections\narea(b) > 0.1")
    for arguments, words in {
        "detr photos --min-score 50": "least score",
        "detr photos --head head.npz": "--head does not go",
        "pets.rules photos": "name an object detector",
        "photos/missing photos": "photos/missing",
    }.items():
        assert main(["extract", *arguments.split()]) == 1
        assert words in capsys.readouterr().err
