"""The sampler against NumPyro's: the smallest effective sample size per second.

    pip install numpyro && python benchmarks/posterior_race.py

Both get the same posterior, counts, chains, warm-up and draws, in float64 on one core, timed by the
processor's clock. NumPyro is compiled ahead, off the clock, and tries a diagonal and a dense mass
matrix. mlnood is timed from the call to the result, with its Hessian, diagnostics and check of the
prior. Its sampler was not tuned on either of these models.
"""

import os
import time
from itertools import combinations

if hasattr(os, "sched_setaffinity"):  # before the libraries count their threads
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import arrays, show
from numpyro.infer import MCMC, NUTS

from mlnood import MLN, Rules, posterior
from mlnood.bayes.diagnostics import Diagnostics

numpyro.enable_x64()
CHAINS, WARMUP, DRAWS = 2, 500, 1000


def pairwise(names):
    lines = [f"concept {name}" for name in names] + names
    return Rules.parse("\n".join(lines + [f"{a} <-> {b}" for a, b in combinations(names, 2)]))


def plants():
    """55 rules on the last 10 columns of Plants, under the normal prior."""
    matrix = arrays("tables", "density-plants")["train"][:, -10:].astype(bool)
    data = {f"x{index}": column for index, column in enumerate(matrix.T)}
    return pairwise(list(data)), {"all": data}, "normal"


def jokes():
    """21 rules on 6 jokes of Jester, in 8 groups by 3 other jokes, under the horseshoe."""
    matrix = arrays("tables", "density-jester")["train"].astype(bool)
    names, group = [f"x{index}" for index in range(6)], matrix[:, 6:9] @ [1, 2, 4]
    data = {str(each): dict(zip(names, matrix[group == each].T, strict=False)) for each in range(8)}
    return pairwise(names), data, "horseshoe"


def horseshoe(name, shape, global_width, slab):
    """Non-centred, as NumPyro's own example writes it."""
    local = numpyro.sample(f"{name}_local", dist.HalfCauchy(jnp.ones(shape)))
    shared = numpyro.sample(f"{name}_global", dist.HalfCauchy(global_width))
    standard = numpyro.sample(f"{name}_standard", dist.Normal(jnp.zeros(shape), 1))
    return standard * ((shared * local) ** -2 + slab**-2) ** -0.5


def numpyro_model(rules, counts, prior):
    names = [concept.name for concept in rules.concepts]
    worlds = dict(zip(names, np.indices([2] * len(names)).reshape(len(names), -1), strict=True))
    false = jnp.asarray(MLN(rules).violations(worlds, "hard").numpy())
    seen = jnp.array([each.false for each in counts.values()])
    rows = jnp.array([each.rows for each in counts.values()])

    def model():
        if prior == "normal":
            weights = numpyro.sample("population", dist.Normal(jnp.zeros(len(rules)), 5.0))
        else:
            weights = horseshoe("population", len(rules), 1.0, 5.0)
        reported = by_group = weights[None]
        if len(counts) > 1:
            by_group = weights + horseshoe("departures", seen.shape, 0.1, 2.0)
            reported = jnp.vstack([weights, by_group])
        numpyro.deterministic("weights", reported.ravel())
        log_z = jax.nn.logsumexp(-by_group @ false.T, axis=1)
        numpyro.factor("data", -(by_group * seen).sum() - rows @ log_z)

    return model


def with_numpyro(model, dense_mass):
    def chain(key):
        kernel = NUTS(model, dense_mass=dense_mass)
        run = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        run.run(key)
        return run.get_samples()["weights"], run.get_extra_fields()["diverging"]

    keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
    start = time.process_time()
    compiled = jax.jit(chain).lower(keys[0]).compile()
    compiling, start = time.process_time() - start, time.process_time()
    draws, diverged = map(np.array, zip(*map(compiled, keys), strict=True))
    return draws, diverged, time.process_time() - start, compiling


def with_mlnood(rules, counts, prior):
    data = counts if len(counts) > 1 else counts["all"]
    start = time.process_time()
    post = posterior(rules, data, prior, chains=CHAINS, warmup=WARMUP, draws=DRAWS, workers=1)
    seconds = time.process_time() - start
    draws = np.concatenate([each.samples for each in (post, *post.groups.values())], 2)
    return draws, post.diverged.numpy(), seconds, None


def race(case):
    rules, data, prior = case()
    counts = {name: MLN(rules).count(rows) for name, rows in data.items()}
    model = numpyro_model(rules, counts, prior)
    runs = {
        "mlnood": with_mlnood(rules, counts, prior),
        "NumPyro, diagonal": with_numpyro(model, dense_mass=False),
        "NumPyro, dense": with_numpyro(model, dense_mass=True),
    }
    ours, records = runs["mlnood"][0], []
    for name, (draws, diverged, seconds, compiling) in runs.items():
        ess = float(Diagnostics.of(draws).ess.min())
        gap = abs(draws.mean((0, 1)) - ours.mean((0, 1))) / ours.std((0, 1))
        records.append(
            {
                "sampler": name,
                "compiling": compiling,
                "seconds": seconds,
                "divergent": int(diverged.sum()),
                "largest gap in a mean (sd)": float(gap.max()),
                "least ESS": ess,
                "a second": ess / seconds,
            }
        )
    for record in records[1:]:
        record["mlnood's ratio"] = records[0]["a second"] / record["a second"]
    show(f"{case.__doc__} (target: 2× NumPyro's best)", records)


if __name__ == "__main__":
    race(plants)
    race(jokes)
