"""NumPyro's `MCMC`, with draws that go to a run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.infer
import xarray as xr
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from tracestore._utils.aliases import Json, PyTree
from tracestore.adapter import (
    Probe,
    Run,
    Writer,
    ZarrTrace,
    check_counts,
    digest,
    saves_warmup,
    unkept,
)
from tracestore.api import open as open_tree
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Function
from tracestore.samplers._shared.identities import comparable
from tracestore.samplers.jax.blocks import Carry, Chains, Key, Phase, Program
from tracestore.samplers.jax.driver import Slot, batches, seed_of
from tracestore.samplers.jax.guards import refuse_oversized
from tracestore.samplers.jax.probes import chain_of, graph_of, steps_probe
from tracestore.samplers.jax.starts import Space
from tracestore.samplers.numpyro.kernel import Fields, kernel_for
from tracestore.samplers.numpyro.model import Outline, outline
from tracestore.samplers.numpyro.probes import sites_probe
from tracestore.samplers.numpyro.resuming import settings_of, undone_on_error
from tracestore.samplers.numpyro.starting import Steering, space_for


class MCMC(numpyro.infer.MCMC):
    """`numpyro.infer.MCMC`, with draws that stream into a run.

    Args:
        sampler: A kernel, such as `NUTS(model)`.
        trace: Where the draws go. A run from `post_warmup_state` adds to them.
        num_warmup: Warm-up steps a chain.
        num_samples: Steps a chain after the warm-up, before thinning.
        num_chains: Chains in the run.
        thinning: Keep one step in so many.
        postprocess_fn: Turns a position into what is stored. The default is the kernel's.
        chain_method: `"parallel"`, `"sequential"`, `"vectorized"` or a function such as `jax.vmap`.
        progress_bar: Whether to show one. It changes no draw.
        progress_rate: Has no effect, as the bar moves with each block of draws.
        jit_model_args: Compile once for all data of the same shapes.
        chain_batch: With `chain_method="vectorized"`, run so many chains at a time.
        save_warmup: Store warm-up draws too.

    Raises:
        InvalidInputError: `trace` is not a `ZarrTrace`, or `chain_batch` does not suit the chains.

    Example:
        >>> import jax, numpyro, tracestore as ts
        >>> from numpyro.infer import NUTS
        >>> from tracestore.samplers.numpyro import MCMC
        >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
        >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
        >>> idata = mcmc.run(jax.random.key(0))
        >>> idata.posterior["x"].shape
        (1, 20)
    """

    def __init__(
        self,
        sampler: MCMCKernel,
        *,
        trace: ZarrTrace,
        num_warmup: int,
        num_samples: int,
        num_chains: int = 1,
        thinning: int = 1,
        postprocess_fn: Function | None = None,
        chain_method: str | Function = "parallel",
        progress_bar: bool = True,
        progress_rate: int | None = None,
        jit_model_args: bool = False,
        chain_batch: int | None = None,
        save_warmup: bool = False,
    ) -> None:
        super().__init__(
            sampler,
            num_warmup=num_warmup,
            num_samples=num_samples,
            num_chains=num_chains,
            thinning=thinning,
            postprocess_fn=postprocess_fn,
            chain_method=chain_method,
            progress_bar=progress_bar,
            jit_model_args=jit_model_args,
        )
        self.progress_rate = progress_rate  # not an argument of NumPyro 0.19
        check_counts(trace, chain_batch=(chain_batch, 1), num_chains=(self.num_chains, 1))
        if chain_batch and (self.chain_method != "vectorized" or sampler.is_ensemble_kernel):
            raise InvalidInputError(
                'chain_batch needs independent chains and chain_method="vectorized".'
            )
        self.trace, self._chain_batch = trace, chain_batch
        self._save_warmup = saves_warmup(trace, save_warmup)
        self._begin: Callable[..., Run] = Run  # a library in front adds its own description
        self._space_for: Callable[..., Space] = space_for  # and may name the position's arrays
        self._space: Space | None = None
        self._identity: Json | None = None
        self._first_carry: Carry = (), None
        self._kernels: dict[Chains, MCMCKernel] = {}  # those that have been initialised
        self._calls = self._draws_before = 0  # of the calls that continue one another
        self._latest: tuple[str, slice] | None = None

    @property
    def idata(self) -> xr.DataTree:
        """The lazy tree of the whole run."""
        return open_tree(self.trace)

    def warmup(
        self,
        rng_key: Key,
        *args: Any,
        extra_fields: Sequence[str] = (),
        collect_warmup: bool = False,
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> None:
        """Adapt, and keep the state for `run`. Both need the same `extra_fields`.

        Args:
            rng_key: A JAX key.
            args, kwargs: The model's arguments.
            extra_fields: Fields of the kernel's state to store as stats, beside the usual ones.
            collect_warmup: Store the warm-up draws.
            init_params: The start, unconstrained. With several chains it has a leading chain axis.

        Raises:
            InvalidInputError, RunExistsError, ChainBusyError, WriteError: As for `run`.

        Example:
            >>> import jax, numpyro, tracestore as ts
            >>> from numpyro.infer import NUTS
            >>> from tracestore.samplers.numpyro import MCMC
            >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
            >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
            >>> mcmc.warmup(jax.random.key(0))
            >>> idata = mcmc.run(mcmc.post_warmup_state.rng_key)
        """
        is_stored = saves_warmup(self.trace, collect_warmup or self._save_warmup)
        phase = Phase(self.num_warmup, True, is_stored)
        with undone_on_error(self):
            self._warmup_state = None
            self._sample(rng_key, [phase], (args, kwargs), extra_fields, init_params)
        self._warmup_state = self._last_state
        self._latest = "warmup_", slice(None)

    def run(
        self,
        rng_key: Key,
        *args: Any,
        extra_fields: Sequence[str] = (),
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> xr.DataTree:
        """Sample, from `post_warmup_state` if there is one.

        Args:
            rng_key: A JAX key.
            args, kwargs: The model's arguments.
            extra_fields: Fields of the kernel's state to store as stats, beside the usual ones.
            init_params: The start, unconstrained. With several chains it has a leading chain axis.

        Returns:
            The lazy tree of the whole run.

        Raises:
            InvalidInputError: A field is not the kernel's, or a resume has another model, data, key
                or settings than the run.
            RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

        Example:
            >>> import jax, numpyro, tracestore as ts
            >>> from numpyro.infer import NUTS
            >>> from tracestore.samplers.numpyro import MCMC
            >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
            >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run(jax.random.key(0), extra_fields=["energy"])
            >>> "energy" in idata.sample_stats
            True
        """
        steps = self.num_warmup if self._warmup_state is None else 0
        phases = [Phase(steps, True, self._save_warmup), Phase(self.num_samples, False)]
        with undone_on_error(self):
            self._sample(rng_key, phases, (args, kwargs), extra_fields, init_params)
        start = self._draws_before
        self._draws_before += self.num_samples // self.thinning
        self._latest = "", slice(start, self._draws_before)
        return self.idata

    def _sample(
        self,
        key: Key,
        phases: list[Phase],
        arguments: PyTree,
        extra: Sequence[str],
        init_params: PyTree,
    ) -> None:
        self._args, self._kwargs = arguments
        if self._warmup_state is None:
            self._identity, self._kernels, self._calls, self._draws_before = None, {}, 0, 0
            self._space = None
        # Entries that a stored run may lack. It then goes on as it began.
        settings = settings_of(self.sampler) | {"fields": "the kernel's own"}
        optional = self._identity or {**comparable(self.trace, settings)}
        self._fields = Fields(self.sampler, extra, prefers_inner="fields" not in optional)
        model = outline(getattr(self.sampler, "model", None), *arguments)
        slots = self._slots()
        if self.chain_method == "vectorized" and self.num_chains > 1:
            refuse_oversized(model.largest_bytes * len(slots[0]), len(slots[0]))
        # A key that the last state carries is not a seed, and is not known again after a crash.
        carried = getattr(self._warmup_state, "rng_key", None)
        notes: Json = {"call": self._calls, "key": None if key is carried else seed_of(key)}
        started = self._started(slots, key, init_params, model)
        program, carry = next(started)
        if self._space:
            position, has_axis = carry[1].z, program.chains.count is not None
            notes |= self._space.metric_notes(carry, position, lambda x: x[1].adapt_state, has_axis)
        is_continuing = self._identity is not None
        if self._identity is None:
            self._identity = self._identity_of(key, init_params, phases) | optional
            self._first_carry = carry
        run = self._begin(
            self.trace,
            "numpyro",
            chains=self.num_chains,
            draws=self._draws_before + self.num_samples // self.thinning,
            warmup=phases[0].steps // self.thinning * phases[0].is_stored,
            save_warmup=phases[0].is_stored,
            identity=self._identity,
            probes=self._probes(program, model),
            graph=graph_of(program, "numpyro"),
            dims=model.dims,
            attrs={"random_seed": seed_of(key), "tuning_steps": self.num_warmup},
            existing="resume" if is_continuing else None,
            start=self._space.start if self._space else "unsupported",
        )
        model.store_data(run)
        total = self.num_chains * sum(phase.steps for phase in phases)
        finals: list[PyTree] = []
        with run.progress(self.progress_bar, total) as advance:
            for slot in slots:
                if finals:
                    program, carry = next(started)
                with run.writer(slot) as writer:
                    carry, done = self._resumed(writer, program, carry, notes, phases)
                    _, state = program.run(writer.extend, carry, done, phases, advance, notes)
                finals.append(state)
        join = jnp.concatenate if isinstance(slots[0], range) else jnp.stack
        self._last_state = (
            finals[0] if len(finals) == 1 else jax.tree.map(lambda *x: join(x), *finals)
        )
        self._calls += 1

    def _probes(self, program: Program, model: Outline) -> list[Probe]:
        """From where the first of the calls began, as points may be too large to be stored."""
        own = sites_probe(
            self._kernels[program.chains],
            (self._args, self._kwargs),
            model,
            program,
            self._first_carry[1],
            omitted=[name for name in model.sites if self.trace.settings.keep.of(name) is None],
            stores_sites=self.postprocess_fn is None,
        )
        steps = steps_probe(program, self._first_carry)
        if own and self._calls:  # the first call has checked the draws, and this compiles nothing
            own = replace(own, recall=None)
        return [own, steps] if own else [steps]

    def _slots(self) -> list[Slot]:
        if self.num_chains == 1 or self.chain_method == "sequential":
            return list(range(self.num_chains))
        return batches(self.num_chains, self._chain_batch or self.num_chains)

    def _started(
        self, slots: list[Slot], key: Key, init_params: PyTree, model: Outline
    ) -> Iterator[tuple[Program, Carry]]:
        """Each writer's program and first carry, as NumPyro would start its chains."""
        init_params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), init_params)
        if self.num_chains > 1:
            key = jax.random.split(key, self.num_chains) if is_prng_key(key) else key
            if any(x.shape[:1] != (self.num_chains,) for x in jax.tree.leaves(init_params)):
                raise InvalidInputError("init_params needs a leading axis of length num_chains.")
        given = self._warmup_state
        if given is not None:
            given = given._replace(rng_key=key[0] if self.sampler.is_ensemble_kernel else key)
        method = self.chain_method
        mapper = jax.pmap if method == "parallel" else method if callable(method) else None
        programs: dict[Chains, Program] = {}
        for slot in slots:
            own = key, init_params, given
            part = slice(slot.start, slot.stop) if isinstance(slot, range) else slot
            if len(slots) > 1:
                own = jax.tree.map(lambda x, part=part: x[part], own)
            chains = Chains(len(slot), mapper) if isinstance(slot, range) else Chains()
            carry = (), self._first_state(chains, *own)
            steering = self._steering(chains, carry[1], model)
            if steering:
                carry = steering.first_carry(carry[1], part, is_new=given is None)
            if chains not in programs:
                programs[chains] = self._program(chains, carry, steering)
            yield programs[chains], carry

    def _steering(self, chains: Chains, state: PyTree, model: Outline) -> Steering | None:
        """For a run that starts from another. The first call reads that one."""
        sampler, arguments = self._kernels[chains], (self._args, self._kwargs)
        if self._space is None and isinstance(sampler, numpyro.infer.HMC):
            one = chain_of(chains, state)
            self._space = self._space_for(
                self.trace, sampler, arguments, model, one, self.num_chains
            )
        if not (self._space and self._space.start):
            return None
        return Steering(sampler, self._space, arguments, self.num_warmup)

    def _first_state(self, chains: Chains, key: Key, init_params: PyTree, given: PyTree) -> PyTree:
        if given is not None and chains in self._kernels:
            return given
        # A vectorised kernel wraps itself in another vmap each time that it is initialised.
        sampler = copy.copy(self.sampler) if chains.count and not chains.mapper else self.sampler
        self._kernels[chains] = sampler

        def init(own: tuple[Key, PyTree]) -> PyTree:
            return sampler.init(own[0], self.num_warmup, own[1], self._args, self._kwargs)

        state = (chains.mapper(init) if chains.mapper else init)((key, init_params))
        return state if given is None else given

    def _program(self, chains: Chains, carry: Carry, steering: Steering | None) -> Program:
        arguments = self._args, self._kwargs
        kernel = kernel_for(
            self._kernels[chains],
            self._fields,
            self.postprocess_fn,
            arguments=None if self._jit_model_args else arguments,
            vectorized=None if chains.mapper else chains.count,
            after_step=steering.after_step if steering else None,
        )
        return Program(
            kernel,
            carry,
            arguments if self._jit_model_args else (),
            chains,
            thinning=self.thinning,
            trace=self.trace,
            remedy="pass the data as the model's arguments, with jit_model_args=True",
        )

    def _identity_of(self, key: Key, init_params: PyTree, phases: list[Phase]) -> Json:
        return {
            "the key": seed_of(key),
            "init_params": digest(init_params, self._warmup_state),
            "num_warmup": self.num_warmup,
            "save_warmup": phases[0].is_stored,
            "thinning": self.thinning,
            "num_samples % thinning": self.num_samples % self.thinning,
            "chain_method": getattr(self.chain_method, "__name__", str(self.chain_method)),
            "chain_batch": self._chain_batch,
        }

    def _resumed(
        self, writer: Writer, program: Program, carry: Carry, notes: Json, phases: list[Phase]
    ) -> tuple[Carry, int]:
        saved = writer.state
        if saved is None or saved["call"] < notes["call"]:
            return carry, 0
        if saved["call"] > notes["call"]:  # this call was finished before the crash
            return program.restored(saved), sum(phase.steps for phase in phases)
        if saved["key"] != notes["key"]:
            raise InvalidInputError(
                f"{self.trace.path}: the key of this call was {saved['key']} and is now "
                f"{notes['key']}. Restore it, choose another path, or pass overwrite=True."
            )
        return program.restored(saved), saved["steps"]

    def get_samples(self, group_by_chain: bool = False, *, lazy: bool = False) -> PyTree:
        """Load the latest call's draws.

        Args:
            group_by_chain: Keep the chain axis.
            lazy: Give dask arrays, and load nothing.

        Returns:
            A NumPy array for each site.

        Raises:
            InvalidInputError: Nothing has been sampled yet.

        Example:
            >>> import jax, numpyro, tracestore as ts
            >>> from numpyro.infer import NUTS
            >>> from tracestore.samplers.numpyro import MCMC
            >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
            >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run(jax.random.key(0))
            >>> mcmc.get_samples()["x"].shape
            (20,)
        """
        group = self._group("posterior")
        found = self._fields.samples(group, group_by_chain, lazy)
        # `Predictive` would draw a latent site that is missing from its prior, so those stay.
        latent = getattr(self._last_state, self._sample_field)
        if not (isinstance(latent, dict) and (absent := unkept(group))):
            return found
        return {name: x for name, x in found.items() if name in latent or name not in absent}

    def get_extra_fields(
        self, group_by_chain: bool = False, *, lazy: bool = False
    ) -> dict[str, Any]:
        """Load the latest call's extra fields.

        Args:
            group_by_chain: Keep the chain axis.
            lazy: Give dask arrays, and load nothing.

        Returns:
            A NumPy array for each, under NumPyro's name.

        Raises:
            InvalidInputError: Nothing has been sampled yet.

        Example:
            >>> import jax, numpyro, tracestore as ts
            >>> from numpyro.infer import NUTS
            >>> from tracestore.samplers.numpyro import MCMC
            >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
            >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run(jax.random.key(0))
            >>> mcmc.get_extra_fields()["diverging"].shape
            (20,)
        """
        return self._fields.extra_fields(self._group("sample_stats"), group_by_chain, lazy)

    def _group(self, kind: str) -> xr.Dataset:
        prefix, draws = self._latest or ("", None)
        groups = self.idata.children if self._latest else {}
        if prefix + "posterior" not in groups:
            raise InvalidInputError(
                "There are no draws yet. Call run, or warmup(collect_warmup=True)."
            )
        group = groups.get(prefix + kind)
        return xr.Dataset() if group is None else group.to_dataset().isel(draw=draws)

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print `ts.summary` of the latest call's draws, without loading them.

        Args:
            prob: The mass of the highest-density interval.
            exclude_deterministic: Show only the sampled sites.

        Raises:
            InvalidInputError: Nothing has been sampled yet.

        Example:
            >>> import jax, numpyro, tracestore as ts
            >>> from numpyro.infer import NUTS
            >>> from tracestore.samplers.numpyro import MCMC
            >>> kernel = NUTS(lambda: numpyro.sample("x", numpyro.distributions.Normal()))
            >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, trace=ts.ZarrTrace("run"))
            >>> idata = mcmc.run(jax.random.key(0))
            >>> mcmc.print_summary()
            mean ...
            Number of divergences: ...
        """
        from tracestore.stats.summaries.summary import summary

        posterior, sampled = self._group("posterior"), getattr(self._last_state, self._sample_field)
        summed = [name for name, each in unkept(posterior).items() if each.has_moments]
        names = [*map(str, [*posterior.data_vars, *summed])]
        if exclude_deterministic and isinstance(sampled, dict):
            names = [name for name in names if name in sampled]
        data = self.idata if {*summed} & {*names} else posterior[names]
        print(summary(data, names if summed else None, ci_prob=prob, ci_kind="hdi"))
        if "diverging" in (stats := self._group("sample_stats")):
            print(f"Number of divergences: {int(stats['diverging'].sum())}")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kernels": {}}
