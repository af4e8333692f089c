"""Open a saved object, and put it to each of its uses. The kind is the start of the file's name."""

import numpy as np
import torch
from PIL import Image

from mlnood import Detector, OnlineRTL
from mlnood.bayes import Posterior
from mlnood.nn import ConceptNetwork


def outputs_of(path, inputs):
    """Lists of numbers by name."""
    use = {"detector": detector, "posterior": posterior, "online": online, "network": network}
    found = use[path.name.partition("-")[0]](path, inputs)
    return {name: torch.as_tensor(values).double().tolist() for name, values in found.items()}


def detector(path, inputs):
    loaded, rows = Detector.load(path), inputs["rows"]
    found = loaded.assess(rows, alpha=0.1)._asdict()
    found |= {f"part {name}": part for name, part in loaded.parts(rows).items()}
    found["explained"] = [each.score for each in loaded.explain(rows)]
    if loaded.mln is not None:
        found["weights"] = loaded.mln.weights
    return found


def posterior(path, inputs):
    loaded = Posterior.load(path)
    return {
        "mean": loaded.mean,
        "sd": loaded.sd,
        "supported": loaded.supported,
        "shrinkage": loaded.shrinkage.mean((0, 1)),
        "ess": loaded.ess,
        "score": loaded.score(inputs["rows"]).mean,
    }


def online(path, inputs):
    loaded, rows = OnlineRTL.load(path), inputs["rows"]
    return {"refined": loaded.update(rows["features"], rows["lit_logits"]), "rows": [loaded.rows]}


def network(path, inputs):
    loaded = ConceptNetwork.load(path)
    picture = Image.fromarray(np.array(inputs["picture"], np.uint8).reshape(10, 10, 3))
    with torch.no_grad():
        return {name: column[0] for name, column in loaded(loaded.prepare(picture)[None]).items()}
