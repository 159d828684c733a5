"""BlackJAX: any sampling algorithm, window adaptation, SG-MCMC, nested sampling and SMC."""

from dataclasses import replace
from typing import Any

import jax
import xarray as xr

from tracestore._utils.aliases import Named, PyTree
from tracestore.adapter import ZarrTrace, check_counts
from tracestore.errors import InvalidInputError, _needs_extra
from tracestore.predictive.aliases import Function
from tracestore.predictive.pytrees import leaf_names
from tracestore.samplers.jax.blocks import Carry, Key
from tracestore.samplers.jax.driver import Job
from tracestore.samplers.jax.starts import space_of

with _needs_extra("blackjax"):
    import blackjax

    from tracestore.samplers.blackjax.mclmc import mclmc_adapted
    from tracestore.samplers.blackjax.nested import sample_nested
    from tracestore.samplers.blackjax.sgmcmc import sample_sgmcmc
    from tracestore.samplers.blackjax.smc import sample_smc
    from tracestore.samplers.blackjax.states import density_from, kernel_of
    from tracestore.samplers.blackjax.windows import window_adapted

__all__ = ["sample", "sample_adapted", "sample_nested", "sample_sgmcmc", "sample_smc"]


def sample(
    algorithm: Any,
    position: PyTree,
    key: Key,
    *,
    draws: int,
    trace: ZarrTrace,
    is_state: bool = False,
    warmup: int = 0,
    save_warmup: bool = False,
    thinning: int = 1,
    chains: int | None = None,
    chain: int | None = None,
    chain_batch: int | None = None,
    progress_bar: bool = True,
) -> xr.DataTree:
    """The draws of `blackjax.util.run_inference_algorithm`.

    Args:
        algorithm: Such as `blackjax.nuts(logdensity, step_size, inverse_mass_matrix)`.
        position: Where to start. With several chains, every array has a leading chain axis.
        key: A JAX key or an integer. Several chains get `split(key, chains)`.
        is_state: Whether `position` is the algorithm's own first state.
        draws: Draws to keep for each chain, after thinning.
        trace: Where the draws go.
        warmup: Steps before the first that counts.
        save_warmup: Store those too.
        thinning: Keep one step in so many.
        chains: Chains to run under `vmap`. The default is the trace's.
        chain: Run only this one of the chains, from a `position` without a chain axis.
        chain_batch: Run so many chains at a time. It can change rounding.
        progress_bar: Whether to show one.

    Returns:
        The lazy tree of `ts.open`.

    Raises:
        InvalidInputError: The chains do not fit the device, or a resume has another model, key
            or start than the run.
        RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

    Example:
        >>> import blackjax
        >>> import jax.numpy as jnp
        >>> import tracestore as ts
        >>> from tracestore.samplers.blackjax import sample
        >>> mala = blackjax.mala(lambda x: -x @ x / 2, 0.5)
        >>> sample(mala, jnp.zeros(3), 0, draws=100, trace=ts.ZarrTrace("run")).posterior["x"].shape
        (1, 100, 3)
    """

    def start(key: Key, position: PyTree) -> Carry:
        if is_state:
            return key, position
        key, init_key = jax.random.split(key)
        return key, algorithm.init(position, init_key)

    def step(carry: Carry, index: jax.Array, _: PyTree) -> tuple[Carry, PyTree]:
        state, info = algorithm.step(jax.random.fold_in(carry[0], index), carry[1])
        return (carry[0], state), (info, {})

    job = Job(
        trace=trace,
        draws=draws,
        warmup=warmup,
        save_warmup=save_warmup,
        thinning=thinning,
        chains=chains,
        chain=chain,
        chain_batch=chain_batch,
        progress_bar=progress_bar,
    )
    if not is_state:
        usual = job.one_chain(position)

        def logdensity(x: PyTree) -> PyTree:
            return getattr(algorithm.init(x, jax.random.key(0)), "logdensity", 0.0)

        space = space_of(trace, leaf_names(usual, "x"), usual, logdensity, chains=job.total)
        job = replace(job, space=space)
    # A first state that the user has made may hold more than `init` could give it.
    density = None if is_state else density_from(lambda x: algorithm.init(x, jax.random.key(0)))
    return job.run("blackjax", kernel_of(step), start, position, key, density=density)


def sample_adapted(
    algorithm: Any,
    logdensity_fn: Function,
    position: PyTree,
    key: Key,
    *,
    draws: int,
    trace: ZarrTrace,
    warmup: int = 1000,
    is_mass_matrix_diagonal: bool = True,
    initial_step_size: float | None = None,
    target_acceptance_rate: float = 0.8,
    parameters: Named | None = None,
    save_warmup: bool = False,
    thinning: int = 1,
    chains: int | None = None,
    chain: int | None = None,
    chain_batch: int | None = None,
    progress_bar: bool = True,
) -> xr.DataTree:
    """`blackjax.window_adaptation` with the first of `split(key)`, then draws with the second.

    Adaptation can be resumed at any step. MCLMC has the stages of `mclmc_find_L_and_step_size`.

    Args:
        algorithm: `blackjax.nuts`, `blackjax.hmc` or `blackjax.mclmc`.
        logdensity_fn: The log density of a position.
        position, key, draws, trace: As in `sample`.
        is_mass_matrix_diagonal, initial_step_size, target_acceptance_rate: As in
            `blackjax.window_adaptation`. MCLMC has no acceptance rate.
        parameters: The algorithm's other arguments, such as `{"num_integration_steps": 20}`.
            MCLMC takes `desired_energy_var` and `integrator`.
        warmup: Steps of adaptation.
        save_warmup, thinning, chains, chain, chain_batch, progress_bar: As in `sample`.

    Returns:
        The lazy tree of `ts.open`.

    Raises:
        InvalidInputError, RunExistsError, ChainBusyError, WriteError: As for `sample`.

    Example:
        >>> import blackjax
        >>> import jax.numpy as jnp
        >>> import tracestore as ts
        >>> from tracestore.samplers.blackjax import sample_adapted
        >>> idata = sample_adapted(
        ...     blackjax.nuts, lambda x: -x @ x / 2, jnp.zeros(3), 0, draws=100,
        ...     trace=ts.ZarrTrace("run"),
        ... )
        >>> idata.posterior["x"].shape
        (1, 100, 3)
    """
    check_counts(trace, warmup=(warmup, 1))
    job = Job(
        trace=trace,
        draws=draws,
        warmup=warmup,
        save_warmup=save_warmup,
        thinning=thinning,
        chains=chains,
        chain=chain,
        chain_batch=chain_batch,
        progress_bar=progress_bar,
    )
    usual = job.one_chain(position)
    names = leaf_names(usual, "x")
    dense = () if is_mass_matrix_diagonal else names
    space = space_of(trace, names, usual, logdensity_fn, chains=job.total, dense=dense)
    job = replace(job, space=space)
    if algorithm is blackjax.mclmc:
        if dense:
            raise InvalidInputError(
                "MCLMC's metric is diagonal. Leave out is_mass_matrix_diagonal."
            )
        size, parameters = sum(x.size for x in jax.tree.leaves(usual)), parameters or {}
        start, step = mclmc_adapted(
            logdensity_fn, warmup, space, size, initial_step_size, parameters
        )
        job = replace(job, attrs={"dimension": size})  # by which `diagnose` judges the energy error
        density = density_from(lambda x: algorithm.init(x, logdensity_fn, jax.random.key(0)))
    else:
        start, step = window_adapted(
            algorithm,
            logdensity_fn,
            warmup,
            space,
            is_mass_matrix_diagonal=is_mass_matrix_diagonal,
            initial_step_size=1.0 if initial_step_size is None else initial_step_size,
            target_acceptance_rate=target_acceptance_rate,
            parameters=parameters,
        )
        density = density_from(lambda x: algorithm.init(x, logdensity_fn))
    return job.run("blackjax", kernel_of(step), start, position, key, density=density)
