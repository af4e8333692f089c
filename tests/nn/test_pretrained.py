import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_models import tiny_model

import mlnood
from mlnood import Rules, nn, storage
from mlnood.nn import pretrained

RULES = Rules.parse("concept class: {a, b}")
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8))
DATA = torch.linspace(-1, 1, 8 * 768).view(8, 3, 16, 16).sin(), torch.arange(8) % 2


@torch.no_grad()
def logits(network):
    return network.eval()(network.prepare(PICTURE)[None])["class_logits"]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", ["dinov2", "dinov3", "mae", "clip_classifier", "clip_vision"])
def test_a_fine_tuned_model_comes_back_with_the_same_logits(tmp_path, kind):
    published = nn.Pretrained(tiny_model(tmp_path / kind, kind))
    network = nn.train(RULES, published, DATA, epochs=2, lr=0.01)
    network.save(tmp_path / "n")
    assert torch.equal(logits(nn.ConceptNetwork.load(tmp_path / "n")), logits(network))
    assert not torch.allclose(network(DATA[0])["features"], published(DATA[0]))


def test_weights_are_saved_under_the_names_in_the_checkpoints_file(tmp_path):
    from safetensors.torch import load_file

    folder = tiny_model(tmp_path / "dinov2", "dinov2")
    nn.train(RULES, nn.Pretrained(folder), DATA, epochs=1).save(tmp_path / "n")
    _, saved = storage.load(tmp_path / "n", "concept network")["backbones"][0]
    assert saved["weights"].keys() == load_file(folder / "model.safetensors").keys()


def test_changed_settings_do_not_reach_a_saved_network(tmp_path):
    folder = tiny_model(tmp_path / "vit")
    network = nn.train(RULES, nn.Pretrained(folder), DATA, frozen=True)
    network.save(tmp_path / "n")
    edit(folder / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    edit(folder / "config.json", hidden_act="relu")
    assert not torch.equal(nn.Pretrained(folder).prepare(PICTURE), network.prepare(PICTURE))
    assert torch.equal(logits(nn.ConceptNetwork.load(tmp_path / "n")), logits(network))
    shutil.rmtree(folder)
    with pytest.raises(mlnood.Error, match="vit is not a folder"):
        nn.ConceptNetwork.load(tmp_path / "n")


def test_a_masked_autoencoder_sees_every_patch(tmp_path):
    backbone = nn.Pretrained(tiny_model(tmp_path / "mae", "mae"))
    images = torch.zeros(5, 3, 16, 16)
    for patch, (top, left) in enumerate([(0, 0), (0, 8), (8, 0), (8, 8)], 1):
        images[patch, :, top, left] = 1
    features = backbone(images)
    assert torch.equal(features, backbone(images))
    assert ((features[1:] - features[0]).abs().amax(1) > 1e-4).all()


def test_a_model_of_free_resolution_names_one_that_works(tmp_path):
    with pytest.raises(mlnood.Error, match=r"NaFlex.*siglip2-base-patch16-224"):
        nn.Pretrained(tiny_model(tmp_path / "naflex", "naflex"))


def test_reduced_precision_is_close_and_is_no_change_of_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_SMALL_MODEL", 0)
    monkeypatch.setattr(pretrained, "_has_bfloat16", lambda: True)
    folder = tiny_model(tmp_path / "vit")
    reduced = nn.Pretrained(folder, "auto")
    assert 0 < (reduced(DATA[0]) - nn.Pretrained(folder)(DATA[0])).abs().max() < 0.1
    assert reduced.state()["weights"] is None
    with pytest.raises(mlnood.Error, match="fine-tune with precision='float32'"):
        nn.train(RULES, reduced, DATA)
    nn.train(RULES, reduced, DATA, frozen=True).save(tmp_path / "n")
    monkeypatch.setattr(pretrained, "_has_bfloat16", lambda: False)  # as on another machine
    assert logits(nn.ConceptNetwork.load(tmp_path / "n")).isfinite().all()


OLD = Path(__file__).with_name("old_transformers")


@pytest.mark.parametrize(
    ("name", "expected"), json.loads((OLD / "logits.json").read_text()).items()
)
def test_a_network_from_transformers_4_45_gives_its_logits(name, expected, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(OLD)
    network = nn.ConceptNetwork.load(name)
    inputs = network.prepare(Image.radial_gradient("L").convert("RGB"))[None]
    assert network(inputs)["class_logits"][0].tolist() == pytest.approx(expected, abs=1e-5)
