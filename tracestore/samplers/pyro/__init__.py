"""Pyro's NUTS and HMC. Each chain has a process, which writes its own draws."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from tracestore._utils.aliases import Named
from tracestore.adapter import (
    Advance,
    Run,
    ZarrTrace,
    check_counts,
    digest,
    saves_warmup,
    unkept,
    widened,
)
from tracestore.api import open as open_tree
from tracestore.errors import ChainBusyError, InvalidInputError, RunExistsError, _needs_extra
from tracestore.samplers._shared.identities import comparable, strategy_digest
from tracestore.samplers.pyro.processes import run_in_processes

with _needs_extra("pyro"):
    import pyro
    import torch
    from pyro.infer.mcmc.api import MAX_SEED

    from tracestore.samplers.pyro.chain import Chain
    from tracestore.samplers.pyro.sites import Sites

__all__ = ["MCMC"]


class MCMC:
    """`pyro.infer.MCMC` with `trace=`. Seed it with `pyro.set_rng_seed`.

    Args:
        kernel: Pyro's NUTS or HMC.
        num_samples: Kept draws a chain.
        warmup_steps: Warm-up draws a chain. The default is `num_samples`.
        initial_params: The start, unconstrained. With several chains it has a leading chain axis.
        num_chains: Above one, each has a process of its own.
        trace: Where the draws go.
        mp_context: How those processes start: `"fork"`, `"spawn"` or `"forkserver"`.
        disable_progbar: Show no progress bar.
        save_params: The sites to store. The default is all latent and deterministic ones.
        save_warmup: Store warm-up draws too.

    Raises:
        InvalidInputError: The kernel is of another kind, or a count or the start cannot be used.

    Example:
        >>> import pyro, tracestore as ts
        >>> from tracestore.samplers.pyro import MCMC
        >>> kernel = pyro.infer.NUTS(lambda: pyro.sample("x", pyro.distributions.Normal(0, 1)))
        >>> mcmc = MCMC(kernel, num_samples=10, trace=ts.ZarrTrace("run"))
        >>> mcmc.run().posterior["x"].shape
        (1, 10)
    """

    def __init__(
        self,
        kernel: Any,
        num_samples: int,
        warmup_steps: int | None = None,
        initial_params: Named | None = None,
        num_chains: int = 1,
        *,
        trace: ZarrTrace,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        save_params: Sequence[str] | None = None,
        save_warmup: bool = False,
    ) -> None:
        warmup = num_samples if warmup_steps is None else warmup_steps
        check_counts(trace, num_samples=(num_samples, 1), warmup_steps=(warmup, 0))
        check_counts(trace, num_chains=(num_chains, 1))
        if not isinstance(kernel, pyro.infer.HMC):
            raise InvalidInputError(
                f"The kernel must be Pyro's NUTS or HMC, not {type(kernel).__name__}."
            )
        if kernel.model is None and initial_params is None:
            raise InvalidInputError("A kernel with a potential_fn needs initial_params.")
        if num_chains > 1 and any(len(x) != num_chains for x in (initial_params or {}).values()):
            raise InvalidInputError("initial_params needs a leading axis of length num_chains.")
        self.kernel, self.trace, self.num_chains = kernel, trace, num_chains
        self.num_samples, self.warmup_steps = num_samples, warmup
        self._initial_params, self._names = initial_params, save_params
        self._save_warmup = saves_warmup(trace, save_warmup)
        self._latent: Collection[str] = ()
        self._method = mp_context or ("spawn" if isinstance(trace.path, str) else None)
        self._show = not disable_progbar

    def run(self, *args: Any, **kwargs: Any) -> xr.DataTree:
        """Sample all chains.

        Args:
            args, kwargs: The model's arguments.

        Returns:
            The lazy tree of `ts.open`.

        Raises:
            InvalidInputError: `save_params` has a name that the model lacks, or a resume has
                another model, data, seed or settings than the run.
            RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.
            SamplerError: A chain's process died.

        Example:
            >>> import pyro, tracestore as ts
            >>> from tracestore.samplers.pyro import MCMC
            >>> kernel = pyro.infer.NUTS(lambda: pyro.sample("x", pyro.distributions.Normal(0, 1)))
            >>> mcmc = MCMC(kernel, num_samples=10, trace=ts.ZarrTrace("run"))
            >>> pyro.set_rng_seed(0)
            >>> idata = mcmc.run()
        """
        generators = pyro.util.get_rng_state()
        try:
            return self._run(args, kwargs)
        except (InvalidInputError, RunExistsError, ChainBusyError):
            pyro.util.set_rng_state(generators)  # the model has been run, and may have drawn
            raise

    def _run(self, args: Sequence[object], kwargs: Named) -> xr.DataTree:
        kernel, seed = self.kernel, torch.initial_seed()
        sites = Sites(kernel, args, kwargs, self.trace, self._names)
        self._latent = sites.latent
        start = self._initial_params
        if start and self.num_chains > 1:
            start = {name: value[0] for name, value in start.items()}
        run = Run(
            self.trace,
            "pyro-ppl",
            chains=self.num_chains,
            draws=self.num_samples,
            warmup=self.warmup_steps,
            save_warmup=self._save_warmup,
            identity={
                "the sampler": f"pyro {type(kernel).__name__}",
                "the seed": seed if seed <= MAX_SEED else None,  # torch's own are far larger
                "the kernel's settings": digest(
                    [kernel._adapter.target_accept_prob, kernel._adapter.dense_mass],
                    [getattr(kernel, n, None) for n in ("_max_tree_depth", "trajectory_length")],
                ),
                "initial_params": digest(self._initial_params),
                "warmup_steps": self.warmup_steps,
                "save_warmup": self._save_warmup,
                **comparable(self.trace, _starting_values(kernel)),
            },
            probes=[sites.probe(start)],
            graph=sites.graph(),
            dims=sites.dims(),
            attrs={"random_seed": seed, "tuning_steps": self.warmup_steps},
        )
        run.add_group("observed_data", sites.observed)
        wanted = sites.deterministic
        chain = Chain(
            run, kernel, self.warmup_steps, self._save_warmup, self._names, wanted, args, kwargs
        )
        with run.progress(self._show) as advance:
            if self.num_chains == 1:
                chain.sample(0, self._initial_params, advance)
            else:
                dtype = torch.get_default_dtype()
                tasks = [
                    partial(_run_seeded, chain, number, seed, dtype, self._initial_params)
                    for number in range(self.num_chains)
                ]
                run_in_processes(tasks, self._method, advance)
        return run.tree()

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, torch.Tensor]:
        """Load every draw, or the same random choice of them that Pyro would make.

        Args:
            num_samples: How many to choose, with replacement. Only those are kept in memory.
            group_by_chain: Keep the chain axis. Each chain then gives `num_samples`.

        Returns:
            A tensor for each stored site.

        Raises:
            RunNotFoundError: Nothing has been sampled yet.
            InvalidInputError: `num_samples` is not a count.

        Example:
            >>> import pyro, tracestore as ts
            >>> from tracestore.samplers.pyro import MCMC
            >>> kernel = pyro.infer.NUTS(lambda: pyro.sample("x", pyro.distributions.Normal(0, 1)))
            >>> mcmc = MCMC(kernel, num_samples=10, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run()
            >>> mcmc.get_samples(4)["x"].shape
            torch.Size([4])
        """
        if isinstance(num_samples, bool):  # no count, so it is the other argument
            num_samples, group_by_chain = None, num_samples or group_by_chain
        check_counts(self.trace, num_samples=(num_samples, 1))
        posterior = open_tree(self.trace)["posterior"].to_dataset()
        if num_samples is not None:
            chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
            among = draws if group_by_chain else chains * draws
            places = torch.randint(among, (num_samples,), device="cpu").numpy()
            chain, draw = np.divmod(places, draws)
            chosen = {"chain": xr.Variable("chosen", chain), "draw": xr.Variable("chosen", draw)}
            posterior = posterior.isel({"draw": draw} if group_by_chain else chosen)
        loaded = {n: torch.from_numpy(widened(posterior, n).values) for n in map(str, posterior)}
        if not group_by_chain and num_samples is None:
            loaded = {name: x.flatten(0, 1) for name, x in loaded.items()}
        # `Predictive` would draw a latent site that is missing from its prior.
        absent: Named = {x.name: x for x in unkept(posterior).values() if x.name in self._latent}
        return {**loaded, **absent}

    def summary(self, prob: float = 0.9) -> None:
        """Print `ts.summary`, without loading the draws.

        Args:
            prob: The mass of the highest-density interval.

        Raises:
            RunNotFoundError: Nothing has been sampled yet.

        Example:
            >>> import pyro, tracestore as ts
            >>> from tracestore.samplers.pyro import MCMC
            >>> kernel = pyro.infer.NUTS(lambda: pyro.sample("x", pyro.distributions.Normal(0, 1)))
            >>> mcmc = MCMC(kernel, num_samples=10, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run()
            >>> mcmc.summary()
            mean ...
            Number of divergences: ...
        """
        from tracestore.stats.summaries.summary import summary

        print(summary(self.trace, ci_prob=prob, ci_kind="hdi"))
        diverging = open_tree(self.trace)["sample_stats"]["diverging"]
        print(f"Number of divergences: {int(diverging.sum())}")


def _starting_values(kernel: pyro.infer.HMC) -> Named:
    """A checkpoint would put its own in their place, so a change would be lost in silence."""
    adapter = kernel._adapter
    return {
        "target_accept_prob": adapter.target_accept_prob,
        "max_tree_depth": getattr(kernel, "_max_tree_depth", None),
        "full_mass": adapter.dense_mass,
        "init_strategy": strategy_digest(kernel._init_strategy),
        "the kernel's initial_params": digest(kernel.initial_params),
        "step_size": digest(adapter._init_step_size),
        "adapt_step_size": adapter.adapt_step_size,
        "adapt_mass_matrix": adapter.adapt_mass_matrix,
        "mass_matrix_adapter": type(adapter.mass_matrix_adapter).__name__,
        "use_multinomial_sampling": getattr(kernel, "use_multinomial_sampling", None),
    }


def _run_seeded(
    chain: Chain, number: int, seed: int, dtype: Any, initial: Any, advance: Advance
) -> None:
    torch.set_num_threads(1)  # the chains share the cores, and a forked thread pool would hang
    torch.set_default_dtype(dtype)
    pyro.set_rng_seed((seed + number) % MAX_SEED)
    chain.sample(number, initial and {name: x[number] for name, x in initial.items()}, advance)
