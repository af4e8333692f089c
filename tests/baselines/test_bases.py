import copy
import pickle

import numpy as np
import pytest
import torch
from peer import pytorch_ood
from scipy.stats import spearmanr
from sklearn import ensemble, mixture, neighbors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlnood
from mlnood import baselines, storage
from mlnood.baselines import BASES, KNN, ODIN, Live, Mahalanobis, Own, ViM, resolve
from mlnood.metrics import auroc

CLASSES, WIDTH = 5, 16
_random = torch.Generator().manual_seed(0)
MEANS = 2 * torch.randn(CLASSES, WIDTH, generator=_random)
HEAD = nn.utils.skip_init(nn.Linear, WIDTH, CLASSES).requires_grad_(False)
HEAD.weight.copy_(0.2 * (MEANS.relu() - MEANS.relu().mean(0)))
HEAD.bias.copy_(0.1 * torch.randn(CLASSES, generator=_random))


def rows(n, seed, inliers=True):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (n,), generator=random)
    noise = torch.randn(n, WIDTH, generator=random)
    features = (MEANS[labels] + 0.6 * noise if inliers else 1.5 * noise).relu()
    return {"features": features, "class_logits": HEAD(features), "class_labels": labels}


TRAIN, TEST, OUTLIERS = rows(600, 1), rows(200, 2), rows(200, 3, inliers=False)
MIXED = {key: torch.cat([TEST[key], OUTLIERS[key]]) for key in ("features", "class_logits")}


OF_NETWORKS = [name for name in BASES if name != "neighbours"]  # which test_tables.py covers


def fitted(name, data=TRAIN):
    return BASES[name]().fit(data, head=HEAD)


@pytest.fixture
def peer():
    return pytorch_ood() or pytest.skip("pytorch-ood is not installed")


PEERS = {
    "msp": lambda p: p.MaxSoftmax(None),
    "energy": lambda p: p.EnergyBased(None),
    "max_logit": lambda p: p.MaxLogit(None),
    "entropy": lambda p: p.Entropy(None),
    "mahalanobis": lambda p: p.Mahalanobis(None),
    "vim": lambda p: p.ViM(None, WIDTH // 2, HEAD.weight, HEAD.bias),
    "she": lambda p: p.SHE(None, HEAD),
    "dice": lambda p: p.DICE(None, HEAD.weight, HEAD.bias, p=0.7),
    "react": lambda p: p.ReAct(None, HEAD),
    "knn": lambda p: p.KNN(None),
}


@pytest.mark.parametrize("name", PEERS)
def test_ranks_as_pytorch_ood_does_and_takes_its_detectors(name, peer):
    theirs = Own(name, PEERS[name](peer)).fit(TRAIN)
    assert spearmanr(fitted(name).score(MIXED), theirs.score(MIXED)).statistic > 0.9999


def test_unit_mahalanobis_ranks_as_pytorch_ood_on_unit_features(peer):
    unit = nn.functional.normalize
    theirs = peer.Mahalanobis(None).fit_features(unit(TRAIN["features"]), TRAIN["class_labels"])
    expected = theirs.predict_features(unit(MIXED["features"]))
    assert spearmanr(fitted("mahalanobis_unit").score(MIXED), expected).statistic > 0.9999


def test_gradnorm_equals_the_gradient_of_the_last_weights(peer):
    theirs = peer.GradNorm(copy.deepcopy(HEAD).requires_grad_(), lambda name: name == "weight")
    assert torch.allclose(fitted("gradnorm").score(MIXED), theirs(MIXED["features"]), rtol=1e-4)


@pytest.mark.parametrize("epsilon", [0.0, 0.05])
def test_odin_equals_pytorch_ood(epsilon, peer):
    network = nn.Sequential(nn.Tanh(), nn.Dropout(), copy.deepcopy(HEAD).double())
    inputs = MIXED["features"].double()
    with torch.inference_mode():
        ours = Live(ODIN(), network, epsilon=epsilon)(inputs)
    assert all(layer.training for layer in network.modules())
    assert torch.allclose(ours - 1, peer.ODIN(network.eval(), eps=epsilon)(inputs), rtol=1e-9)


def test_ours_stands_in_for_a_pytorch_ood_detector(peer):
    labels = torch.cat([TRAIN["class_labels"], torch.full((200,), -1)])
    inputs = torch.cat([TRAIN["features"], OUTLIERS["features"]])
    live = Live(ViM(), nn.Identity(), head=HEAD).to("cpu")
    assert isinstance(live, pytorch_ood("api").Detector)
    live.fit(DataLoader(TensorDataset(inputs, labels), batch_size=100))
    assert torch.allclose(live(MIXED["features"]), fitted("vim").score(MIXED), atol=1e-3)


def test_detectors_that_need_images_say_what_to_do(peer):
    with pytest.raises(mlnood.Error, match="odin_score"):
        resolve(peer.ODIN(HEAD))


def test_neighbours_are_exact_among_many_rows(device):
    train, test = (rows(n, 4)["features"].to(device) for n in (1501, 1800))
    unit = nn.functional.normalize
    expected = torch.cdist(unit(test).double(), unit(train).double()).kthvalue(5).values
    found = KNN(k=5).fit({"features": train}).score({"features": test})
    assert torch.allclose(found.double(), expected, atol=1e-5)


def test_kl_and_ensemble_follow_their_formulas():
    logits, odds = MIXED["class_logits"], MIXED["features"][:, 0] - 1
    divergence = (0.2 * (0.2 / logits.softmax(1)).log()).sum(1)
    assert torch.allclose(fitted("kl").score(MIXED), -divergence, atol=1e-5)
    mean = (logits.softmax(1).amax(1) + odds.abs().sigmoid()) / 2
    found = baselines.Ensemble().score({"class_logits": logits, "lit_logits": odds})
    assert torch.allclose(found, 1 - mean, atol=1e-6)


def test_msp_tells_confident_rows_apart_and_handles_ties():
    logits = torch.tensor([[50.0, 0, 0], [40, 0, -torch.inf], [1, 1, 1]])
    expected = torch.tensor([2 * np.exp(-50), np.exp(-40), 2 / 3]).float()
    assert torch.allclose(baselines.MSP().score({"class_logits": logits}), expected, atol=0)


def test_classic_detectors_equal_scikit_learn():
    train, test = TRAIN["features"].double().numpy(), MIXED["features"].double().numpy()
    models = {
        "isolation_forest": ensemble.IsolationForest(random_state=0),
        "lof": neighbors.LocalOutlierFactor(novelty=True),
        "gmm": mixture.GaussianMixture(10, reg_covar=1e-4 * train.var(0).mean(), random_state=0),
    }
    for name, model in models.items():
        expected = -model.fit(train).score_samples(test)
        assert fitted(name).score(MIXED).numpy() == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("name", OF_NETWORKS)
def test_separates_saves_and_follows_the_device(name, device, tmp_path):
    train, test = ({key: t.to(device) for key, t in data.items()} for data in (TRAIN, MIXED))
    before, random = copy.deepcopy([train, test]), torch.get_rng_state()
    base = fitted(name, train)
    scores = base.score(test)
    assert scores.device.type == device
    assert auroc(scores[:200], scores[200:]) > 0.6
    assert torch.allclose(base.score({k: t[:1] for k, t in test.items()}), scores[:1], rtol=1e-3)
    storage.save(tmp_path / "base", "detector", base.state())
    loaded = baselines.from_state(storage.load(tmp_path / "base", "detector"))
    for twin in (loaded, pickle.loads(pickle.dumps(base))):
        assert torch.equal(twin.score(test), scores)
    torch.testing.assert_close([train, test], before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("name", [name for name in OF_NETWORKS if BASES[name].learns])
@pytest.mark.parametrize("n", [2, 9, 100])
@pytest.mark.parametrize("alive", [0, 10])
def test_few_rows_dead_features_and_absent_classes(name, n, alive):
    train = {key: t[TRAIN["class_labels"] != 2][:n].half() for key, t in TRAIN.items()}
    train["features"][:, alive:] = 0
    assert fitted(name, train).score(MIXED).isfinite().all()


def test_predicted_classes_stand_in_for_labels():
    predicted = {**TRAIN, "class_labels": TRAIN["class_logits"].argmax(1)}
    expected = Mahalanobis().fit(predicted).score(MIXED)
    assert torch.equal(
        fitted("mahalanobis", {"features": TRAIN["features"]}).score(MIXED), expected
    )


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_mahalanobis_ignores_the_scale_of_features(scale):
    train, test = ({**data, "features": data["features"] * scale} for data in (TRAIN, MIXED))
    expected = fitted("mahalanobis").score(MIXED)
    assert torch.allclose(Mahalanobis().fit(train).score(test), expected, rtol=1e-3)


def test_objects_are_averaged_over_those_present():
    logits = MIXED["class_logits"][:9].reshape(3, 3, 5)
    mask = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0]]).bool()
    each = -logits.logsumexp(2).numpy()
    found = baselines.Energy().score({"digit_logits": logits, "slot_mask": mask})
    assert found.tolist() == pytest.approx([each[0].mean(), each[1, 1], 0])


def test_names_columns_and_functions():
    def size(data):
        return data["features"].sum(1)

    bases = resolve(["MaxLogit", "mine", size, KNN(k=3)])
    assert list(bases) == ["max_logit", "mine", "size", "knn"]
    data = {**TEST, "mine_score": np.arange(200)}
    assert bases["mine"].score(data).tolist() == list(range(200))
    assert torch.equal(bases["size"].score(data), size(TEST).double())


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (lambda: BASES["dice"]().fit(TRAIN), "pass a head"),
        (lambda: KNN().score(TEST), "before scoring"),
        (lambda: KNN(k=0).fit(TRAIN), "k between"),
        (lambda: ViM(dims=WIDTH).fit(TRAIN), "fewer dims"),
        (lambda: fitted("knn").score({"features": np.ones((2, 3))}), "had 16"),
        (lambda: ViM().fit(TRAIN, head=nn.Linear(3, CLASSES)), "reads 3 features"),
        (lambda: ViM().fit(TRAIN, head=nn.Linear(WIDTH, 3)), "3 outputs"),
        (lambda: BASES["energy"]().score({"class_probs": [[0.2, 0.3, 0.5]]}), "class_logits"),
        (lambda: BASES["msp"]().score({"a_logits": [1.0], "b_logits": [2.0]}), "a, b tie"),
        (lambda: resolve(lambda data: [1.0])["lambda"].score(TEST), "one for each"),
        (lambda: resolve([KNN(k=1), KNN(k=2)]), "two bases"),
    ],
)
def test_mistakes_are_named(job, cause):
    with pytest.raises(mlnood.Error, match=cause):
        job()


def test_a_live_detector_reads_its_target():
    def network(x):
        return {"class_logits": x[:, :5], "color_logits": x[:, 5:8]}

    inputs = TRAIN["features"]
    live = Live(BASES["energy"](), network, target="color").fit([(inputs, torch.zeros(600))])
    assert torch.allclose(live(inputs), -inputs[:, 5:8].logsumexp(1))


def test_labels_in_words_fall_back_to_the_predicted_classes():
    rng = np.random.default_rng(0)
    data = {"class_logits": rng.normal(size=(200, 3)), "features": rng.normal(size=(200, 5))}
    labelled = data | {"class_labels": rng.choice(["cat", "dog", "eel"], 200)}
    scores = [mlnood.Detector(None).fit(rows).score(data) for rows in (data, labelled)]
    assert torch.equal(*scores)
    with pytest.raises(mlnood.Error, match="'eel' is not a value"):
        mlnood.Detector(mlnood.Rules.parse("concept class: {cat, dog, emu}")).fit(labelled)
