"""The posterior of rule weights: speed against NumPyro and Pyro, and whether it can be believed.

    python benchmarks/posterior.py [speed] [signs] [decoys] [coverage]

Everything runs on one core, timed by the processor's clock. `speed` needs `pip install numpyro`.
"""

import os
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import combinations

if hasattr(os, "sched_setaffinity"):  # before the libraries count their threads
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import numpy as np
import pyro
import torch
from common import arrays, show
from pyro.infer import MCMC, NUTS

from mlnood import MLN, Rules, posterior
from mlnood.bayes import RuleModel
from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.isolation import isolated
from mlnood.bayes.potential import Potential
from mlnood.bayes.priors import horseshoe_variance

SIGNS = Rules.shipped("gtsrb")


def timed(job, *args, **settings):
    start = time.process_time()
    return job(*args, **settings), time.process_time() - start


def worlds():
    """The peers' log Z sums over distinct patterns of broken rules: 44 terms, and not 860."""
    sizes = [len(concept.values) for concept in SIGNS.concepts]
    columns = np.indices(sizes).reshape(len(sizes), -1)
    data = {concept.name: column for concept, column in zip(SIGNS.concepts, columns, strict=True)}
    false, times = np.unique(MLN(SIGNS).violations(data, "hard"), axis=0, return_counts=True)
    return false, np.log(times)


def ours(counts):
    return posterior(SIGNS, counts, "laplace", scale=3, workers=1).samples.numpy()


def with_numpyro(counts, chain_method):
    import jax
    import numpyro

    false, log_times = worlds()

    def model():
        w = numpyro.sample("w", numpyro.distributions.Laplace(np.zeros(len(SIGNS)), 3.0))
        log_z = jax.nn.logsumexp(log_times - jax.numpy.asarray(false) @ w)
        numpyro.factor("data", -w @ counts.false - counts.rows * log_z)

    run = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model),
        num_warmup=500,
        num_samples=1000,
        num_chains=4,
        chain_method=chain_method,
        progress_bar=False,
    )
    run.run(jax.random.PRNGKey(0))
    return np.array(run.get_samples(group_by_chain=True)["w"])


def with_pyro(counts):
    false, log_times, seen = map(torch.from_numpy, (*worlds(), counts.false))

    def model():
        w = pyro.sample("w", pyro.distributions.Laplace(0 * seen, 3.0).to_event(1))
        pyro.factor("data", -w @ seen - counts.rows * (log_times - false @ w).logsumexp(0))

    with isolated(0):
        run = MCMC(NUTS(model), 500, 200, disable_progbar=True)
        run.run()
    return run.get_samples(group_by_chain=True)["w"].numpy()


def with_pyros_kernel(counts):
    """What mlnood would reach without a sampler of its own."""
    model = RuleModel(SIGNS, counts, "laplace", scale=3)
    geometry = Geometry(model)
    potential = Potential(geometry, model.priors.variance(), geometry.mode)

    class Energy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            value, ctx.gradient = potential(z.detach().numpy())
            return z.new_tensor(value)

        @staticmethod
        def backward(ctx, upstream):
            return torch.from_numpy(ctx.gradient)

    with isolated(0):
        kernel = NUTS(potential_fn=lambda sites: Energy.apply(sites["z"]), adapt_mass_matrix=False)
        start = {"z": torch.zeros(len(SIGNS), dtype=torch.float64)}
        run = MCMC(kernel, 1000, 150, initial_params=start, disable_progbar=True)
        run.run()
    return np.array([[potential.weights(z) for z in run.get_samples()["z"].numpy()]])


def speed():
    import numpyro

    numpyro.enable_x64()
    counts, records = MLN(SIGNS).count(arrays("gtsrb", "val")), []
    samplers = {
        "mlnood": ours,
        "NumPyro, chains in turn": partial(with_numpyro, chain_method="sequential"),
        "NumPyro, chains vectorised": partial(with_numpyro, chain_method="vectorized"),
        "Pyro": with_pyro,
        "Pyro's kernel on mlnood's potential": with_pyros_kernel,
    }
    for name, sampler in samplers.items():
        draws, seconds = timed(sampler, counts)
        ess = float(Diagnostics.of(draws).ess.min())
        records.append(
            {
                "sampler": name,
                "draws": draws[..., 0].size,
                "mean weight": float(draws.mean()),
                "seconds": seconds,
                "least ESS": ess,
                "a second": ess / seconds,
            }
        )
    for record in records[1:]:
        record["mlnood's ratio"] = records[0]["a second"] / record["a second"]
    show(
        "43 traffic-sign rules, Laplace(0, 3), call to result, JIT included (target: 2× NumPyro)",
        records,
    )


def signs():
    counts, records = MLN(SIGNS).count(arrays("gtsrb", "val")), []
    for copies in (1, 1000):
        more = replace(counts, rows=copies * counts.rows, false=copies * counts.false)
        post, seconds = timed(posterior, SIGNS, more, workers=1)
        records.append(
            {
                "rows": more.rows,
                "draws": post.diverged.numel(),
                "seconds": seconds,
                "largest R-hat": float(post.r_hat.max()),
                "least ESS": float(post.ess.min()),
                "divergent": int(post.diverged.sum()),
            }
        )
    show(
        "Traffic signs, defaults (targets: R-hat < 1.01, < 1% divergent, flat time)", records, ".5g"
    )


def implications(concepts, count, rng):
    names = [f"x{index}" for index in range(concepts)]
    pairs = rng.permutation(list(combinations(names, 2)))[:count]
    return Rules.parse(
        "\n".join([*(f"concept {name}" for name in names), *map(" -> ".join, pairs)])
    )


def decoys():
    records = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rules, planted = implications(11, 50, rng), np.append(rng.uniform(1, 2, 10), np.zeros(40))
        post = posterior(rules, MLN(rules.with_weights(planted)).sample(2000, seed), workers=1)
        records.append(
            {
                "seed": seed,
                "planted kept": int(post.supported[:10].sum()),
                "decoys kept": int(post.supported[10:].sum()),
                "draws": post.diverged.numel(),
                "largest R-hat": float(post.r_hat.max()),
                "divergent": int(post.diverged.sum()),
            }
        )
    show("10 planted rules among 40 decoys, 2,000 rows (target: 9 or more, 2 or fewer)", records)


def coverage():
    """Weights are planted from the prior, for which a right posterior covers at its stated rate."""
    rng, records = np.random.default_rng(0), []
    plant = {
        "horseshoe": lambda: rng.normal(
            0, horseshoe_variance(rng.standard_cauchy(8), rng.standard_cauchy(), 2) ** 0.5
        ),
        "normal": lambda: rng.normal(0, 2, 8),
        "laplace": lambda: rng.laplace(0, 2, 8),
    }
    for prior, draw in plant.items():
        covered = []
        for seed in range(80):
            rules, planted = implications(6, 8, rng), torch.tensor(draw())
            data = MLN(rules.with_weights(planted)).sample(500, seed)
            post = posterior(rules, data, prior, seed, scale=2, chains=1, draws=400, warmup=50)
            low, high = post.interval(0.9)
            covered.append(float(((low < planted) & (planted < high)).double().mean()))
        error = float(np.std(covered) / len(covered) ** 0.5)
        records.append(
            {"prior": prior, "covered": float(np.mean(covered)), "standard error": error}
        )
    show("90% intervals over 80 data sets of 8 rules (target: close to 0.9)", records, ".3f")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decoys, coverage, signs, speed)}
    for name in sys.argv[1:] or parts:
        parts[name]()
