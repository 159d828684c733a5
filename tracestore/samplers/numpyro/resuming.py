"""Telling a call from the one that began the run, and undoing a call that is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpyro.infer
from numpyro.infer.mcmc import MCMCKernel

from tracestore._utils.aliases import Json
from tracestore.adapter import digest
from tracestore.samplers._shared.identities import strategy_digest


def settings_of(sampler: MCMCKernel) -> Json:
    """The kernel's arguments that a probe might not show, as they act only at the start or late."""
    kernels = list(_nested(sampler))
    settings: Json = {}
    for name in ("init_strategy", "step_size", "inverse_mass_matrix", "trajectory_length"):
        given = [getattr(each, f"_{name}", None) for each in kernels]
        settings[name] = digest([strategy_digest(value) for value in given])
    settings["the kernel"] = " around ".join(type(each).__name__ for each in kernels)
    for name in ("max_tree_depth", "target_accept_prob", "adapt_step_size", "adapt_mass_matrix"):
        given = [getattr(each, f"_{name}") for each in kernels if hasattr(each, f"_{name}")]
        settings[name] = given[0] if len(given) == 1 else given
    return settings


@contextmanager
def undone_on_error(mcmc: numpyro.infer.MCMC) -> Iterator[None]:
    """A call must start its kernel to learn what the run is, and only then can be refused."""
    before = [(each, dict(vars(each))) for each in (mcmc, *_nested(mcmc.sampler))]
    try:
        yield
    except Exception:
        for each, attributes in before:
            vars(each).clear()
            vars(each).update(attributes)
        raise


def _nested(kernel: MCMCKernel) -> Iterator[MCMCKernel]:
    yield kernel
    for inner in getattr(kernel, "_kernels", None) or [getattr(kernel, "inner_kernel", None)]:
        if inner is not None:
            yield from _nested(inner)
