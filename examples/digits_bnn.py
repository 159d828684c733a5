"""A Bayesian neural network on handwritten digits, with a posterior far larger than its budget.

The digits are the UCI set by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

import itertools
import time
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from _common import arguments, print_peak_memory
from dask.utils import format_bytes
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tracestore as ts
from tracestore.samplers.blackjax import sample_sgmcmc

options = arguments(__doc__, "digits")
WIDTHS, DRAWS = ((64, 24, 10), 40) if options.small else ((64, 256, 200, 10), 1000)
CHAINS, MEMORY = 4, "128MB"

images, labels = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(images / 8 - 1, labels, random_state=0)


def logits(layers: list[dict[str, Any]], x: Any) -> Any:
    for layer in layers:
        output = x @ layer["w"] * (2 / len(layer["w"])) ** 0.5 + 0.1 * layer["b"]
        x = jax.nn.relu(output)
    return output


def log_prior(layers: Any) -> Any:
    return -0.5 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(layers))


def log_likelihood(layers: Any, row: Any) -> Any:
    return jax.nn.log_softmax(logits(layers, row[0]))[row[1]]


def from_prior(key: Any) -> list[dict[str, Any]]:
    return [
        {"w": jax.random.normal(jax.random.fold_in(key, i), shape), "b": jnp.zeros(shape[1])}
        for i, shape in enumerate(itertools.pairwise(WIDTHS))
    ]


started = time.perf_counter()
gradient = blackjax.sgmcmc.gradients.grad_estimator(log_prior, log_likelihood, len(train_x))
idata = sample_sgmcmc(
    blackjax.sgld(gradient),
    jax.vmap(from_prior)(jax.random.split(jax.random.key(0), CHAINS)),
    jax.random.key(1),
    data=(train_x, train_y),
    batch_size=64,
    step_size=1e-3,
    warmup=2000,
    draws=DRAWS,
    thinning=8,
    trace=ts.ZarrTrace(options.path, chains=CHAINS, memory=MEMORY, overwrite=True),
)
print(f"Sampled in {time.perf_counter() - started:.0f} s\n")


def classify(key: Any, layers: Any) -> dict[str, Any]:
    scores = jax.nn.log_softmax(logits(layers, test_x))
    return {"probability": jnp.exp(scores), "log_score": scores[jnp.arange(len(test_y)), test_y]}


ts.save(options.path, "predictions", ts.predict(idata, classify, memory=MEMORY), memory=MEMORY)
predictions = ts.open(options.path)["predictions"]
guesses = predictions["probability"].mean(["chain", "draw"]).values.argmax(axis=1)

started = time.perf_counter()
print("The weights:", ts.diagnose(idata, worst=3, memory=MEMORY), sep="\n")
print(
    f"\nChecked in {time.perf_counter() - started:.0f} s. A network's weights are not identified,"
)
print("so chains disagree on them. What they predict is the fairer test:")
problems = ts.diagnose(predictions["log_score"], worst=0).problems
print(*problems or ["No problem found."], sep="\n")
print(f"\nHeld-out accuracy: {(guesses == test_y).mean():.1%} of {len(test_y)} digits")
print(f"Posterior: {format_bytes(idata.posterior.nbytes)} in {options.path}, with memory={MEMORY}")
print_peak_memory()
