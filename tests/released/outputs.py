"""Open a saved object, and put it to each of its uses. The kind is the start of the file's name."""

import numpy as np
import torch
from PIL import Image

from mlnood import Detector, OnlineRTL
from mlnood.bayes import Posterior
from mlnood.nn import ConceptNetwork


def outputs_of(path, inputs):
    """Lists of numbers by name."""
    use = {each.__name__: each for each in (detector, monitor, posterior, online, network)}
    found = use[path.name.partition("-")[0]](path, inputs)
    return {name: torch.as_tensor(values).double().tolist() for name, values in found.items()}


def detector(path, inputs):
    loaded, rows = Detector.load(path), inputs["boxes" if "scenes" in path.name else "rows"]
    found = loaded.assess(rows, alpha=0.1)._asdict()
    found |= {f"part {name}": part for name, part in loaded.parts(rows).items()}
    found["explained"] = [each.score for each in loaded.explain(rows)]
    if loaded.mln is not None:
        found["weights"] = loaded.mln.weights
    return found


def monitor(path, inputs):
    loaded = Detector.load(path.with_name("detector-default.mlnood")).resume_monitor(path)
    alarm = loaded.update(inputs["rows"])
    return {
        "alarm": [alarm],
        "rows": [loaded.rows],
        "by part": [list(each.values())[-1] for each in loaded.records()],
    }


def posterior(path, inputs):
    loaded = Posterior.load(path)
    return {f"mean of {name}": group.mean for name, group in loaded.groups.items()} | {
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
