"""What nested sampling and SMC share: one population of points, moved by one compiled step."""

import math

import jax
import jax.numpy as jnp

from tracestore._utils.aliases import PyTree
from tracestore.adapter import Run, ZarrTrace, digest
from tracestore.errors import InvalidInputError
from tracestore.samplers.jax.blocks import Carry, Chains, Kernel, Key, Program
from tracestore.samplers.jax.driver import as_arrays, seed_of
from tracestore.samplers.jax.probes import Density, density_probe, graph_of, steps_probe
from tracestore.stats.kernels.evidence import as_attrs


def checked_points(points: PyTree, name: str) -> PyTree:
    points = as_arrays(points, name)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(points)}
    if len(lengths) != 1 or min(lengths) < (2,):
        raise InvalidInputError(
            f"Every array of {name} needs the same first axis, with a row for each of many draws "
            f"from the prior. Their shapes are {[leaf.shape for leaf in jax.tree.leaves(points)]}."
        )
    return points


def begin_run(
    trace: ZarrTrace,
    key: Key,
    points: PyTree,
    kernel: Kernel,
    carry: Carry,
    *,
    operands: PyTree = (),
    density: Density | None = None,
    save_warmup: bool = False,
) -> tuple[Program, Run]:
    """`points` are the first. The run's evidence is NaN until the sampler has finished."""
    if (trace.settings.chains or 1) > 1:
        raise InvalidInputError(
            f"The trace has chains={trace.settings.chains}, and this sampler makes one. Give "
            "each run a path of its own, and merge them with ts.concat."
        )
    carry = jax.tree.map(jnp.asarray, carry)
    remedy = "build the algorithm once"
    program = Program(kernel, carry, operands, Chains(), thinning=1, trace=trace, remedy=remedy)
    seed, start = seed_of(key), digest(jax.tree.leaves(points))
    probes = [density_probe(program, density, carry[1])] if density else []
    return program, Run(
        trace,
        "blackjax",
        chains=1,
        draws=None,
        save_warmup=save_warmup,
        identity={"the key": seed, "the first points": start, "save_warmup": save_warmup},
        probes=[*probes, steps_probe(program, carry, starts=1)],
        graph=graph_of(program, "blackjax"),
        attrs={"random_seed": seed, **as_attrs(math.nan, math.nan)},
    )
