"""Putting named values into new copies of a user's model object or tree."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.digests import sized_digest
from tracestore._utils.tensors import converter, device_of, is_key, is_torch, to_numpy, wrapper_for
from tracestore._utils.text import listed
from tracestore._utils.trees import KeyPath, box, children_of, dotted, node_of
from tracestore.errors import InvalidInputError
from tracestore.predictive.inputs import Posterior
from tracestore.predictive.modules import BlankModule
from tracestore.predictive.nesting import Get, Place

# What DDP, `torch.compile` and peft put into the names of weights, or leave out when they save.
_WRAPPERS = {"module", "_orig_mod", "default", "modules_to_save"}
_NUMBERS = bool, int, float, complex


type Build = Callable[[Get], PyTree]


class Template:
    """Checks once that `like` fits. Each call then makes another object, and shares no array.

    Args:
        is_partial: Whether `like` supplies the arrays that were not stored.
        training: The mode of the networks that are made.

    Attributes:
        needed: The variables that a call asks for.
        device: That of the first leaf that is torch's, if there is one.
    """

    def __init__(self, like: PyTree, run: Posterior, *, is_partial: bool, training: bool) -> None:
        self._run, self._used = run, set[str]()
        self._is_partial, self._training = is_partial, training
        self._stems = {stem for name in run.shapes for stem in _stems(name)}
        counts = Counter(map(_unwrapped, run.shapes))
        self._aliases = {_unwrapped(n): n for n in run.shapes if counts[_unwrapped(n)] == 1}
        self._supplied: list[PyTree] = []
        self._frozen: dict[str, PyTree] = {}  # the weights of `like` that the run has stored once
        self.needed: list[str] = []
        self.device: PyTree = None
        is_bare = children_of(like) is None
        if is_bare and not hasattr(like, "shape"):
            raise InvalidInputError(
                "like must be a torch module, a state dict or a pytree of arrays, not a "
                f"{type(like).__name__}."
            )
        only = tuple(run.shapes) if len(run.shapes) == 1 else ("x",)
        self._build = self._bind(like, only if is_bare else (), is_field=False)
        if spare := [name for name in run.shapes if name not in self._used]:
            raise InvalidInputError(
                f"like has no leaf for {', '.join(map(repr, spare[:5]))}. Give it one, or leave "
                "the variable out, as with idata.posterior.to_dataset().drop_vars."
            )
        self.needed = list(dict.fromkeys(self.needed))
        if self._supplied:
            self._check_base()
        self._supplied, self._frozen = [], {}

    def __call__(self, get: Get) -> PyTree:
        return self._build(get)

    def _check_base(self) -> None:
        """The weights that the run knows must be `like`'s, or the others are not its either."""
        run = self._run
        given = {*map(sized_digest, self._supplied)} if run.bases else set()
        absent = [_lacking(base, given) for base in run.bases]
        other = [
            name
            for name, weights in self._frozen.items()
            if not np.array_equal(to_numpy(weights), run.fixed_value(name), equal_nan=True)
        ]
        if any(absent) and not all(absent) and not other:
            raise InvalidInputError(
                "like has the base of only some of these draws: their runs or chains had different "
                "ones, or it changed during sampling. Open those of one base by themselves."
            )
        if any(absent) or other:
            which = listed(other) if other else f"{max(absent)} arrays"
            raise InvalidInputError(
                f"like has another base than the one that these draws were made on: {which} "
                "differ. Load the weights that the sampler had, in the type that it had them."
            )

    def _stored_name(self, path: KeyPath) -> str:
        name = dotted(path)
        return name if name in self._stems else self._aliases.get(_unwrapped(name), name)

    def _bind(
        self, like: PyTree, path: KeyPath, is_field: bool, index: tuple[int, ...] = ()
    ) -> Build:
        if is_torch(like, "nn.Module"):
            return self._module(like, path)
        if boxed := box(like):
            inner = (*path, "value") if dotted((*path, "value")) in self._stems else path
            inside = self._bind(boxed.children["value"], inner, is_field, index)
            return lambda get: boxed.make([inside(get)])
        if (node := node_of(like)) is None:
            place = Place(self._stored_name(path), index)
            if is_torch(like) and self.device is None:
                self.device = device_of(like)
            if place.name in self._run.shapes:
                return self._stored_leaf(like, place, is_field)
            return self._absent_leaf(like, place.name, is_field)
        is_sequence = isinstance(like, list | tuple)
        has_fields = is_field or not (is_sequence or isinstance(like, Mapping))
        if is_sequence and dotted(path) in self._run.shapes:  # it was stored as one array
            if self._run.shapes[dotted(path)][len(index) :][:1] != (len(like),):
                raise self._misfit(Place(dotted(path), index), f"{len(like)} items")
            parts = [self._bind(x, path, has_fields, (*index, at)) for at, x in enumerate(like)]
        else:
            parts = []
            for at, (key, child) in enumerate(node.children.items()):
                by_position = is_sequence and dotted((*path, at)) in self._stems
                parts.append(self._bind(child, (*path, at if by_position else key), has_fields))
        make, training = node.make, self._training
        if is_field:
            return lambda get: make([part(get) for part in parts])
        return lambda get: _in_mode(make([part(get) for part in parts]), training)

    def _absent_leaf(self, like: PyTree, name: str, is_field: bool) -> Build:
        """A setting of `like` is kept. So is a value, but only on request."""
        self._run.require([name], only_moving=self._is_partial)
        is_number = type(like) in _NUMBERS
        is_value = hasattr(like, "shape") or (is_number and not is_field)
        if not is_value or self._run.blanks.intersection(_stems(name)):
            return lambda _: like
        has_values = hasattr(like, "__array__") and not getattr(like, "is_meta", False)
        if not (self._is_partial and (is_number or has_values)):
            remedy = "Give it values." if self._is_partial else "Pass partial=True to keep it."
            raise InvalidInputError(
                f"like has the leaf {name!r}, which was not stored. {remedy} There are: "
                f"{listed(self._run.shapes)}."
            )
        self._supplied.append(like)
        return _repeated(like)

    def _stored_leaf(self, like: PyTree, place: Place, is_field: bool) -> Build:
        run, name, is_number = self._run, place.name, type(like) in _NUMBERS
        self._used.add(name)
        if not (is_number or hasattr(like, "shape")):
            raise self._misfit(place, repr(like))
        shape = (*like.shape, *like.dtype._impl.key_shape) if is_key(like) else np.shape(like)
        if tuple(shape) != run.shapes[name][len(place.at) :]:
            raise self._misfit(place, f"shape {tuple(shape)}")
        dtype = str(getattr(like, "dtype", ""))
        if run.dtypes[name].kind in "fc" and ("int" in dtype or "bool" in dtype):
            raise self._misfit(place, f"dtype {like.dtype}")
        if is_number and is_field and (fixed := run.constant(name)) is not None:
            # A size must not be traced, and a flag such as `inference` is the caller's to set.
            return lambda _: like if isinstance(like, bool) else fixed
        convert = converter(like)
        if name in run.fixed and is_torch(like):
            if is_torch(like, "nn.Parameter") and not like.is_meta:
                self._frozen[name] = like
            return _repeated(convert(run.fixed_value(name)[place.at]))
        self.needed.append(name)
        return lambda get: convert(get(place))

    def _module(self, module: PyTree, path: KeyPath) -> Build:
        if is_torch(module, "nn.parallel.DistributedDataParallel"):
            module = module.module  # a copy of the wrapper would wait for the other processes
        state = module.state_dict(keep_vars=True)
        names = {key: self._stored_name((*path, key)) for key in state}
        # A tied weight is read once, under a name that was stored if there is one.
        stored_last = sorted(state, key=lambda key: names[key] in self._stems)
        owners = {id(state[key]): key for key in stored_last}
        for key, value in state.items():
            name, owner = names[key], names[owners[id(value)]]
            if name != owner and is_torch(value) and name in self._run.shapes:
                if not self._run.are_tied(name, owner):
                    raise InvalidInputError(
                        f"like ties {name!r} to {owner!r}, which differ in the draws. Untie them."
                    )
                self._used.add(name)
        parts = {
            key: self._bind(value, (*path, key), is_field=True)
            for key, value in state.items()
            if not is_torch(value) or owners[id(value)] == key
        }
        blank = BlankModule(module, state, self._training)
        return lambda get: blank.filled({key: part(get) for key, part in parts.items()})

    def _misfit(self, place: Place, found: str) -> InvalidInputError:
        run, name = self._run, dotted((place.name, *place.at))
        shape = run.shapes[place.name][len(place.at) :]
        return InvalidInputError(
            f"like has {found} at {name!r}, which was stored as {run.dtypes[place.name]} of "
            f"shape {shape}."
        )


def template_for(like: PyTree, run: Posterior, is_partial: bool, training: bool) -> Template | None:
    if like is not None:
        return Template(like, run, is_partial=is_partial, training=training)
    if is_partial or training:
        raise InvalidInputError("partial and training are about a network. Pass it as like.")
    return None


def _lacking(base: set[str], given: set[str]) -> int:
    """A base may have had parts that the model does not use, such as its first head."""
    unknown = {each.split(":")[0] for each in given - base}
    return sum(each.split(":")[0] in unknown for each in base - given)


def _stems(name: str) -> list[str]:
    """A dotted name, and the names of the containers around it."""
    return [name[:at] for at, letter in enumerate(name + ".") if letter == "."]


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _in_mode(network: PyTree, training: bool) -> PyTree:
    equinox, nnx = sys.modules.get("equinox"), sys.modules.get("flax.nnx")
    if equinox and isinstance(network, equinox.Module):
        return equinox.nn.inference_mode(network, not training)
    if nnx and isinstance(network, nnx.Module):
        (network.train if training else network.eval)()
    return network


def _repeated(leaf: PyTree) -> Build:
    """The leaf as it is now, for every draw. Tensors share their memory until one is written."""
    if not is_torch(leaf):
        kept = copy.copy(leaf)
        return lambda _: kept.copy() if isinstance(kept, np.ndarray) else kept
    kept, wrap = leaf.detach().clone(), wrapper_for(leaf)
    return lambda _: wrap(kept._lazy_clone())
