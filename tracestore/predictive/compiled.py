"""Telling JAX programs apart by what they compute, so that equal ones compile once.

A function's identity says neither that it is new (a fresh closure) nor that it is the same (a
global that has changed). Its trace says both.
"""

import hashlib
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import without_keys
from tracestore.errors import _warn

type Program = ClosedJaxpr | Jaxpr

_MOST_KEPT = 16
_MOST_OF_ONE_STRUCTURE = 2

_programs: OrderedDict[tuple[Hashable, ...], Any] = OrderedDict()
_compiles: Counter[Hashable] = Counter()
_lock = threading.RLock()


class Fingerprint(NamedTuple):
    """Its two digests are the same in every process for the same program."""

    structure: str
    with_constants: str
    callbacks: tuple[Hashable, ...]
    is_opaque: bool  # whether a callback gives it a result
    has_decisions: bool  # such as whether to accept, which hide the numbers that led to them


def fingerprint(closed_jaxpr: Program) -> Fingerprint:
    walk = _Walk()
    structure, with_constants = walk.of(closed_jaxpr)
    return Fingerprint(
        structure.hex(),
        with_constants.hex(),
        tuple(walk.callbacks),
        walk.is_opaque,
        walk.has_decisions,
    )


def placement(tree: PyTree) -> tuple[Hashable, ...]:
    """Which devices hold the arrays. A compiled program takes no others."""
    return tuple(x.sharding if getattr(x, "committed", 0) else None for x in jax.tree.leaves(tree))


def compiled_once[T](
    found: Fingerprint, options: Hashable, build: Callable[[], T], remedy: str | None
) -> T:
    """The program that `build` makes, which is kept only among a few recent ones."""
    kind = found.structure, options
    key = kind, found.with_constants, found.callbacks
    with _lock:
        if key not in _programs:
            siblings = [other for other in _programs if other[0] == kind]
            if len(siblings) >= _MOST_OF_ONE_STRUCTURE:
                del _programs[siblings[0]]
            if len(_programs) >= _MOST_KEPT:
                _programs.popitem(last=False)
            _programs[key] = build()
            _compiles[kind] += 1
            if remedy and _compiles[kind] == _MOST_OF_ONE_STRUCTURE + 1:
                _warn(
                    "The same function keeps being compiled, as each call closes over other data. "
                    f"To compile it once, {remedy}."
                )
        _programs.move_to_end(key)
        return _programs[key]


type _Pair = tuple[bytes, bytes]  # hashes without the values of constants, and with them


def _hashed(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()


def _joined(label: object, pairs: list[_Pair]) -> _Pair:
    return _hashed(label, [p[0] for p in pairs]), _hashed(label, [p[1] for p in pairs])


def _is_decision(equation: JaxprEqn) -> bool:
    """Whether it gives a truth value, or makes a whole number of a real one."""
    given, made = (
        {getattr(getattr(atom.aval, "dtype", None), "kind", "") for atom in atoms}
        for atoms in (equation.invars, equation.outvars)
    )
    return "b" in made or ("f" in given and "i" in made and "i" not in given)


class _Walk:
    """Hashes each value from those it is made of, so names and the order of lines do not count."""

    def __init__(self) -> None:
        self.callbacks: list[Hashable] = []
        self.is_opaque = self.has_decisions = False
        self._seen: dict[int, _Pair] = {}

    def of(self, program: Program) -> _Pair:
        if id(program) not in self._seen:
            self._seen[id(program)] = self._program(program)
        return self._seen[id(program)]

    def _program(self, program: Program) -> _Pair:
        jaxpr = getattr(program, "jaxpr", program)
        known = {
            variable: _joined((position, str(variable.aval)), [])
            for position, variable in enumerate([*jaxpr.invars, *jaxpr.constvars])
        }
        constants = getattr(program, "consts", ())
        known |= dict(zip(jaxpr.constvars, map(self._constant, constants), strict=False))

        def read(atom: Literal | Var) -> _Pair:
            return self._constant(atom.val) if isinstance(atom, Literal) else known[atom]

        effects = []
        for equation in jaxpr.eqns:
            if callback := equation.params.get("callback"):
                self.callbacks.append(callback)
                self.is_opaque |= bool(equation.outvars)
            self.has_decisions |= _is_decision(equation)
            names = sorted(equation.params)
            inputs = [self._parameter(equation.params[name]) for name in names]
            made = _joined((equation.primitive.name, names), [*inputs, *map(read, equation.invars)])
            for position, variable in enumerate(equation.outvars):
                known[variable] = _joined((position, str(variable.aval)), [made])
            if equation.effects:
                effects.append(made)
        signature = [str(variable.aval) for variable in jaxpr.invars]
        return _joined(signature, [*map(read, jaxpr.outvars), *effects])

    def _constant(self, value: object) -> _Pair:
        array = np.asarray(without_keys(value), order="C")
        kind = _hashed(array.dtype.name, array.shape)
        return kind, hashlib.blake2b(array.reshape(-1).view(np.uint8), key=kind).digest()[:8]

    def _parameter(self, value: Any) -> _Pair:
        if hasattr(value, "eqns"):
            return self.of(value)
        if isinstance(value, tuple | list):
            return _joined("sequence", list(map(self._parameter, value)))
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value)
        # Rules for differentiation are spent by now, and their text holds paths and addresses.
        is_code = callable(value) or hasattr(value, "call_wrapped")
        return _joined("code" if is_code else re.sub("0x[0-9a-f]+", "", repr(value)), [])
