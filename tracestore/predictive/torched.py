"""Running a user's torch function on a block of draws."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import to_numpy, to_torch
from tracestore._utils.trees import leaves_of, map_leaves
from tracestore._utils.workers import Pool
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Arrays
from tracestore.predictive.evaluators import NumpyEvaluator
from tracestore.predictive.inputs import DrawBlock
from tracestore.predictive.nesting import Place
from tracestore.predictive.observations import Batch

try:
    import torch
except ModuleNotFoundError as error:
    raise InvalidInputError('backend="torch" needs torch, which is not installed.') from error

# Each thread that runs a network keeps memory for its activations, and a team of OpenMP threads.
_caller = Pool(1)


class TorchEvaluator(NumpyEvaluator):
    """Dropout takes no generator, so calls that take turns seed torch's own, and put it back."""

    def __post_init__(self, example: Batch | None) -> None:
        """The device is that of `like`, or else of the observations or the arguments."""
        given = [*self.args, *leaves_of(example.load() if example else {})]
        devices = [each.device for each in given if torch.is_tensor(each) and not each.is_cpu]
        own = self.template and self.template.device
        self._device = own or next(iter(devices), torch.device("cpu"))
        self.is_on_device = self._device.type != "cpu"
        super().__post_init__(example)

    def _in_turn[T](self, work: Callable[[], T], takes_turns: bool) -> T:
        def without_gradients() -> T:
            devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            with torch.no_grad(), torch.random.fork_rng(devices, enabled=self.overlap_from > 0):
                return work()

        call = partial(super()._in_turn, without_gradients, takes_turns)
        return _caller.run(call) if takes_turns else call()

    def _try(self, first: DrawBlock, example: Batch | None) -> Arrays:
        """Results that stay the same to the bit under other weights are not those of a draw."""
        made = super()._try(first, example)
        moving = self.template.needed if self.template else []
        are_real = any(self.posterior.dtypes[name].kind == "f" for name in moving)
        reals = [x[np.isfinite(x)][:4096] for x in made.values() if x.dtype.kind == "f"]
        if not (self.template and are_real and any(len(np.unique(x % 1)) > 2 for x in reals)):
            return made  # classes, scores and counts may well stay the same

        def shifted(place: Place) -> np.ndarray:
            value = first.taken(0, place)
            if value.dtype.kind != "f":
                return value
            value = np.multiply(value, 0.75, out=value if value.flags.writeable else None)
            return np.add(value, 0.01, out=value) if value.ndim else value + 0.01

        other = {}
        with suppress(Exception):  # which is an answer too
            other = self._one(self.template(shifted), first.numbers[0], example)
        if other and all(np.array_equal(x, to_numpy(other.get(n))) for n, x in made.items()):
            raise InvalidInputError(
                "The function gives the same numbers for other weights, so all draws would agree. "
                "Let it call the network that it is given, not the model. If it does, pass a like "
                "without the wrapper or hook that brings in weights from elsewhere."
            )
        return made

    def _value(self, draws: DrawBlock, row: int, place: Place) -> torch.Tensor:
        return to_torch(np.asarray(draws.value(row, place))).to(self._device)

    def _key(self, seeds: np.random.SeedSequence) -> torch.Generator:
        own, shared = seeds.generate_state(2, np.uint64).tolist()
        if self.overlap_from > 0:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(shared)
        return torch.Generator(self._device).manual_seed(own)

    def _draw(self, draws: DrawBlock, row: int) -> PyTree:
        if self.template:
            return self.template(partial(draws.taken, row))
        return super()._draw(draws, row)

    def _rows(self, batch: Batch) -> PyTree:
        def placed(leaf: PyTree) -> PyTree:
            if isinstance(leaf, np.ndarray):
                leaf = torch.tensor(leaf)
            return leaf.to(self._device) if torch.is_tensor(leaf) else leaf

        place = partial(map_leaves, placed)
        data = batch.placed(place) if self.is_on_device else place(batch.load())
        return map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, data)
