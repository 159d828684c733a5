"""The states of random number generators, as a checkpoint holds them."""

import sys
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tracestore._utils.aliases import Json, PyTree
from tracestore.errors import InvalidInputError, _warn

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


@dataclass(frozen=True)
class SavedBits:
    """A NumPy generator: its numbers follow from `state`, and its children from `seeds`."""

    state: Json
    seeds: Json | None = None

    @classmethod
    def of(cls, generator: np.random.Generator) -> Self:
        bits = generator.bit_generator
        state = dict(bits.state)
        if state["bit_generator"] not in _BIT_GENERATORS:
            raise InvalidInputError(
                f"A {state['bit_generator']} generator is not one of NumPy's own."
            )
        return cls(state, getattr(bits.seed_seq, "state", None))

    def generator(self) -> np.random.Generator:
        kinds = {name: getattr(np.random, name) for name in _BIT_GENERATORS}
        seeds = np.random.SeedSequence(**self.seeds) if self.seeds else None
        bits = kinds[self.state["bit_generator"]](seeds)
        bits.state = self.state
        return np.random.Generator(bits)


@dataclass(frozen=True)
class SavedKey:
    """One of JAX's typed keys, as its integers and the name of its algorithm."""

    data: PyTree
    impl: str


@dataclass(frozen=True)
class SavedGenerator:
    """Stands in for a `torch.Generator` that cannot be one: it has more, or its device is absent.

    Attributes:
        cuda: With `torch.default_generator`, the state of each GPU's default generator.
    """

    state: PyTree
    device: str
    cuda: list[PyTree] = field(default_factory=list)

    def get_state(self) -> PyTree:
        return self.state


def saved_generator(generator: PyTree) -> SavedGenerator:
    """`torch.default_generator` is only the CPU's, but people mean all that `manual_seed` sets."""
    torch = sys.modules["torch"]
    cuda = []
    if generator is torch.default_generator and torch.cuda.is_initialized():
        cuda = torch.cuda.get_rng_state_all()
    return SavedGenerator(generator.get_state(), str(generator.device), cuda)


def restore_generator(generator: PyTree, saved: PyTree, where: str) -> PyTree:
    torch = sys.modules["torch"]
    if isinstance(saved, torch.Generator):
        saved = saved_generator(saved)
    if not isinstance(saved, SavedGenerator):
        raise InvalidInputError(
            f"{where} is a generator, but the checkpoint has {type(saved).__name__}."
        )
    if torch.device(saved.device).type != generator.device.type:
        raise InvalidInputError(
            f"{where} is a generator on {generator.device}, but the checkpoint's was on "
            f"{saved.device}, whose random numbers are others. Resume on that kind of device."
        )
    if generator is torch.default_generator:
        _restore_cuda(saved.cuda, where)
    return generator.set_state(saved.state)


def _restore_cuda(states: list[PyTree], where: str) -> None:
    cuda = sys.modules["torch"].cuda
    if states and cuda.is_available():
        cuda.init()  # or it would apply an earlier `manual_seed` after these
        cuda.set_rng_state_all(states[: cuda.device_count()])
    elif states:
        _warn(
            f"{where} was saved with CUDA's random numbers, and there is no CUDA here. Sampling "
            "goes on with the CPU's, so the draws differ from those of a run that never stopped."
        )
    elif cuda.is_initialized():
        _warn(
            f"{where} was saved without CUDA's random numbers. If the earlier draws used them, "
            "they now start again: give torch.cuda.manual_seed_all a new seed."
        )
