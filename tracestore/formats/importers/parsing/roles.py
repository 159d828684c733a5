"""What each column of a table is for, by its name and its first cells."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError
from tracestore.formats.importers.parsing import chain_columns, spelling
from tracestore.formats.importers.parsing.columns import is_stat
from tracestore.formats.importers.parsing.text import is_formula, number_in, option

ROLES = "variable", "stat", "chain", "draw", "warmup", "weight", "log_weight", "skip"
_WEIGHING = ["weight", "log_weight"]
ROW_NAMES, COUNT, EMPTY = "row names", "another count of draws", "empty"  # none of them is stored

# Names that no parameter has, and then names that one may have. The first of each role wins.
_RESERVED = {
    "chain": (".chain", "chain__", "_chain"),
    "draw": (".iteration", "iter__", ".draw", "draw__"),
    "warmup": (".warmup", "warmup__"),
    "log_weight": (".log_weight", "log_weight__"),
    "weight": (".weight",),
}
_PLAIN = {
    "chain": (
        *("chain", "chains", "chain_id", "chain_idx", "chain_index", "chain_number"),
        *("walker", "replicate_id"),
    ),
    "draw": ("draw", "iteration", "iter", "draws", "iterations", "draw_id", "draw_idx"),
    "warmup": (
        *("warmup", "is_warmup", "warm_up", "tune", "tuning"),
        *("burnin", "burn_in", "is_burnin"),
    ),
    "log_weight": ("log_weight", "log_weights", "logweight", "logwt"),
}
_WEIGHTS = "weight", "weights", "importance_weight", "sample_weight"
_UNNAMED = re.compile(r"unnamed:_[\d.]+|\.\.\.\d+|__index_level_\d+__|row\.?names?")
_COUNTERS = "X", "index", "level_0", "row", "Row", "Column1"  # of rows, once saved and read again
_STEPS = "sample", "step", "generation"
_SUMMARY = re.compile(r"r_?hat(_\w+)?|ess_\w+|n_eff|mcse\w*|(std)?dev|sd|std")
_PHASES = {r"warm.?up|burn.?in|tun(e|ing)|adapt\w*|yes|t": 1.0, r"sampl\w+|posterior|no|f": 0.0}
# Statistics that Turing, PyMC and NumPyro write with no mark, and ArviZ's names for them.
_RENAMED = {
    "numerical_error": "diverging",
    "divergent": "diverging",
    "hamiltonian_energy": "energy",
    "hamiltonian_energy_error": "energy_error",
    "max_hamiltonian_energy_error": "max_energy_error",
    "nom_step_size": "step_size_nom",
    "accept_stat": "acceptance_rate",
    "accept_prob": "acceptance_rate",
    "stepsize": "step_size",
    "treedepth": "tree_depth",
    "n_leapfrog": "n_steps",
    "num_steps": "n_steps",
}
_UNCHANGED = (
    *("lp", "logjoint", "logprior", "loglikelihood", "log_density", "is_accept", "is_adapt"),
    *("diverging", "n_steps", "tree_depth", "step_size", "step_size_bar", "acceptance_rate"),
    *("energy", "energy_error", "max_energy_error", "potential_energy", "reached_max_treedepth"),
    *("perf_counter_diff", "perf_counter_start", "process_time_diff", "index_in_trajectory"),
    *("largest_eigval", "smallest_eigval", "divergences"),
)
_STATS = _RENAMED | {name: name for name in _UNCHANGED}

type Head = Callable[[int], list[str]]  # a column's first cells, by its position


@dataclass
class Roles:
    """By position. `stored` has each variable and stat, named as `labelled_columns` reads it."""

    where: str
    names: list[str]
    given: dict[int, str]
    special: dict[int, str] = field(default_factory=dict)  # what is neither variable nor stat
    stored: dict[int, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)  # guesses that the user should hear of
    sides: list[list[int]] = field(default_factory=list)  # if chains lie side by side

    def place(self, role: str) -> int | None:
        return next((at for at, own in self.special.items() if own == role), None)

    @property
    def weights(self) -> dict[int, str]:
        """Like `stored`."""
        return {at: "log_weight__" for at, role in self.special.items() if role in _WEIGHING}

    def is_guess(self, position: int) -> bool:
        is_reserved = any(_folded(self.names[position]) in each for each in _RESERVED.values())
        return position not in self.given and not is_reserved


def find_roles(written: list[str], head: Head, given: Mapping[str, str], where: str) -> Roles:
    if not isinstance(given, Mapping) or any(role not in ROLES for role in given.values()):
        raise InvalidInputError(f"columns must give each name one of these roles: {listed(ROLES)}.")
    found, doubted = chain_columns.sides_of(written), None
    if not found and (suffixed := chain_columns.sides_of(written, chain_columns.SUFFIX)):
        names = {written[at] for side in suffixed for at in side} | {*suffixed[0].values()}
        said = {given[name] for name in names & given.keys()}
        if "chain" in said or chain_columns.cannot_be_indices(suffixed):
            found = suffixed
            given = {a: role for a, role in given.items() if role != "chain" or a not in names}
        elif "variable" not in said and chain_columns.are_in_codas_order(suffixed):
            doubted = suffixed
    if found and (roles := _roles_of_sides(written, found, head, given, where)):
        return roles
    roles = _roles_of(written, head, given, where)
    if doubted and _are_all(doubted, roles):
        name = written[min(doubted[0])]
        roles.doubts.append(
            f"the number at the end of {name!r} and its like is taken for an index. If it is the "
            f"chain, as from coda, pass {option(name, 'chain')}. The role 'variable' confirms "
            "that it is not."
        )
    return roles


def _roles_of_sides(
    written: list[str], found: chain_columns.Sides, head: Head, given: Mapping[str, str], where: str
) -> Roles | None:
    """The first chain's columns get their roles by their own names, and the others follow."""
    kept = [side for side in found if any(given.get(written[at]) != "skip" for at in side)] or found
    own = {written[at]: name for side in kept for at, name in side.items()}
    given = {own.get(name, name): role for name, role in given.items()}
    given |= {written[at]: "skip" for side in kept[1:] for at in side}
    names = [kept[0].get(at, name) for at, name in enumerate(written)]
    if {*written} & {*kept[0].values()}:
        return None
    as_written = {name: given[name] for name in given.keys() & _names_of(written)}
    if not _are_all(kept, _roles_of(written, head, as_written, where)):
        return None
    roles = _roles_of(names, head, given, where)
    roles.sides = [list(side) for side in kept]
    for side in roles.sides[1:]:
        for at, twin in zip(side, kept[0], strict=True):
            roles.names[at] = names[twin]
            for by_position in (roles.given, roles.special, roles.stored):
                by_position.pop(at, None)
                if twin in by_position:
                    by_position[at] = by_position[twin]
    return roles


def _are_all(found: chain_columns.Sides, roles: Roles) -> bool:
    """Whether no other column holds a variable or the chain."""
    inside = {at for side in found for at in side}
    return roles.place("chain") is None and roles.stored.keys() <= inside


def _names_of(written: list[str]) -> list[str]:
    return [name or f"column {at + 1}" for at, name in enumerate(written)]


def _roles_of(written: list[str], head: Head, given: Mapping[str, str], where: str) -> Roles:
    names = _names_of(written)
    roles = Roles(where, names, _given(names, given, where))
    roles.special = {
        at: role for at, role in roles.given.items() if role not in ("variable", "stat")
    }
    for kinds in (["chain"], ["draw"], ["warmup"], _WEIGHING):
        if len(same := [names[at] for at, role in roles.special.items() if role in kinds]) > 1:
            raise InvalidInputError(f"{where}: only one of {listed(same)} can be the {kinds[0]}.")
    free = {at: _folded(name) for at, name in enumerate(written) if at not in roles.given}
    _find_special(roles, free, head)
    free = {at: name for at, name in free.items() if at not in roles.special}
    is_summary = any(map(_SUMMARY.fullmatch, list(free.values())[:50]))
    for at, name in free.items():
        if name in _STEPS and at < 3 and roles.place("draw") is None:
            _judge_steps(roles, at, head(at))
        elif not name or _UNNAMED.fullmatch(name):
            _judge_unnamed(roles, at, head(at), is_blank=not name, is_summary=is_summary)
        elif len(free) > 1 and _is_named_as_counter(roles, at):
            _judge_counter(roles, at, head(at))
    _name_stored(roles, {at: name for at, name in free.items() if at not in roles.special}, head)
    return roles


def phase_of(cell: str) -> float:
    """1 for a word that means warm-up, 0 for one that means a kept draw, and otherwise NaN."""
    words = (value for word, value in _PHASES.items() if re.fullmatch(word, cell.lower()))
    return next(words, math.nan)


def _folded(name: str) -> str:
    return name.lower().replace(" ", "_").replace("-", "_")


def _given(names: list[str], given: Mapping[str, str], where: str) -> dict[int, str]:
    """A variable's name stands for all of its columns."""
    if not given:
        return {}
    dotted = spelling.bracketed(dict(enumerate(names)))
    variables = [spelling.parts_of(dotted.get(at, name))[0] for at, name in enumerate(names)]
    if unknown := given.keys() - {*names, *variables}:
        raise InvalidInputError(
            f"{where}: there is no column {listed(unknown)}. There are {listed(names, 30)}."
        )
    found = (given.get(a, given.get(b)) for a, b in zip(names, variables, strict=True))
    return {at: role for at, role in enumerate(found) if role}


def _find_special(roles: Roles, free: dict[int, str], head: Head) -> None:
    places: dict[str, list[int]] = {}
    for at, name in free.items():
        places.setdefault(name, []).append(at)
    for role, reserved in _RESERVED.items():
        for name in (*reserved, *_PLAIN.get(role, ())):
            for at in places.get(name, ()):
                cells, is_reserved = head(at), name in reserved
                rivals = _WEIGHING if role in _WEIGHING else [role]
                holder = next((i for i, own in roles.special.items() if own in rivals), None)
                is_beside_guess = holder is not None and roles.is_guess(holder)
                if is_reserved and role in ("chain", "draw") and _are_missing(cells):
                    roles.special[at] = EMPTY  # tidybayes, where it knows only .draw
                elif holder is None and (is_reserved or _fits(role, cells)):
                    roles.special[at] = role
                elif role == "draw" and (is_reserved or (is_beside_guess and _is_rising(cells))):
                    roles.special[at] = COUNT
    for at in places.get("phase", []) + places.get("stage", []):
        are_phases = all(phase_of(cell) >= 0 for cell in head(at))
        if roles.place("warmup") is None and head(at) and are_phases:
            roles.special[at] = "warmup"
    if (weights := roles.place("log_weight")) is not None and roles.is_guess(weights):
        name = roles.names[weights]
        roles.doubts.append(
            f"{name!r} is taken for the draws' log weights. Confirm that with "
            f"{option(name, 'log_weight')}, or give it the role 'variable'."
        )


def _fits(role: str, cells: list[str]) -> bool:
    if role == "warmup":
        return all(number_in(cell) in (0, 1) or phase_of(cell) >= 0 for cell in cells)
    # Its first cell is enough: a later one that is no count is an error, which names the option.
    return role != "draw" or _starts_as_index(cells) or _are_missing(cells[:1])


def _starts_as_index(cells: list[str]) -> bool:
    return all(number is None or number.is_integer() for number in map(number_in, cells[:1]))


def _whole_numbers(cells: list[str]) -> list[float]:
    return [n for n in map(number_in, cells) if n is not None and n.is_integer()]


def _are_missing(cells: list[str]) -> bool:
    return bool(cells) and all(n is not None and math.isnan(n) for n in map(number_in, cells))


def _is_rising(cells: list[str]) -> bool:
    """In even steps, at least at first."""
    whole = _whole_numbers(cells[:3])
    return len(whole) == 3 and whole[2] - whole[1] == whole[1] - whole[0] > 0


def _judge_steps(roles: Roles, at: int, cells: list[str]) -> None:
    whole, has_chains = _whole_numbers(cells), roles.place("chain") is not None
    if has_chains and len(whole) == len(cells) and whole[:2] == sorted(whole[:2]):
        roles.special[at] = "draw"
    elif not has_chains and _is_rising(cells):
        roles.special[at] = COUNT


def _judge_unnamed(
    roles: Roles, at: int, cells: list[str], is_blank: bool, is_summary: bool
) -> None:
    skip = option(roles.names[at], "skip")
    if _are_missing(cells):
        roles.special[at] = EMPTY
    elif cells and re.fullmatch(r"\(\d+, \d+\)", cells[0]) and roles.place("chain") is None:
        roles.special[at] = "chain"  # ArviZ's stacked chain and draw
    elif cells and is_summary and number_in(cells[0]) is None:
        raise InvalidInputError(
            f"{roles.where}: this seems a summary, with a row for each parameter, and not draws. "
            f"On line 2, {cells[0][:40]!r} is not a number. If these are draws, pass {skip}."
        )
    elif (at == 0 or not is_blank) and _starts_as_index(cells):
        roles.special[at] = ROW_NAMES
    elif is_blank:
        raise InvalidInputError(
            f"{roles.where}: {roles.names[at]} has no name. Name it, or say what it is for, as in "
            f"{skip}."
        )


def _is_named_as_counter(roles: Roles, at: int) -> bool:
    """Row names get a name of their own when a table is read and saved again, and stay in front."""
    name = roles.names[at]
    is_counter = name in _COUNTERS or (re.fullmatch(r"X\.\d+", name) and "X" in roles.names[:10])
    return bool(is_counter) and all(roles.special.get(i) == ROW_NAMES for i in range(min(at, 4)))


def _judge_counter(roles: Roles, at: int, cells: list[str]) -> None:
    whole = [number for number in _whole_numbers(cells) if number >= 0]
    are_distinct = len({*whole}) == len(cells) > 2
    # They have gaps once rows are filtered out, and start again once tables are joined.
    starts_counting = _whole_numbers(cells[:3]) in ([0, 1, 2], [1, 2, 3])
    if starts_counting or (are_distinct and whole == sorted(whole)):
        roles.special[at] = ROW_NAMES
    elif are_distinct:
        roles.doubts.append(
            f"{roles.names[at]!r} is taken for a variable. If it holds row names, pass "
            f"{option(roles.names[at], 'skip')}. The role 'variable' confirms the guess."
        )


def _name_stored(roles: Roles, free: dict[int, str], head: Head) -> None:
    names = {at: name for at, name in enumerate(roles.names) if at not in roles.special}
    left_out = set()
    for at, name in names.items():
        is_quoted = name[0] == "'" and is_formula(name[1:])  # by `spreadsheet_safe`
        group, own = spelling.without_group(name[1:] if is_quoted else name)
        names[at] = own
        if group == "sample_stats" and at in free:
            names[at] = _as_stat(own)
        elif group not in (None, "posterior") and at in free:
            roles.special[at] = "skip"
            left_out.add(group)
    if left_out:
        roles.doubts.append(
            f"the columns of {listed(sorted(left_out))} are left out. netCDF keeps every group."
        )
    names = {at: name for at, name in names.items() if at not in roles.special}
    names |= spelling.bracketed(names)
    has_marks = any(is_stat(spelling.parts_of(name)[0]) for name in names.values())
    stats = _plain_stats(roles, free, has_marks)
    for at, name in names.items():
        role, variable = roles.given.get(at), spelling.parts_of(name)[0]
        if role == "stat" or at in stats:
            name = _as_stat(_STATS.get(_folded(name), name))
        elif role == "variable" and is_stat(variable):
            name = spelling.escaped(variable) + name[len(variable) :]
        elif variable in ("chain", "draw"):
            name = f"{variable}_{name[len(variable) :]}"
            if not role:
                roles.doubts.append(
                    f"{variable!r} is taken for a variable, and is stored as '{variable}_'. To "
                    f"confirm, pass {option(variable, 'variable')}. Its other role is {variable!r}."
                )
        elif free.get(at) in _WEIGHTS and not has_marks and _may_weigh(roles, head(at)):
            roles.doubts.append(
                f"{name!r} is taken for a variable. If it weighs the draws, pass "
                f"{option(name, 'weight')}. The role 'variable' confirms that it does not."
            )
        roles.stored[at] = name


def _may_weigh(roles: Roles, cells: list[str]) -> bool:
    return not roles.weights and not any(cell.startswith("-") for cell in cells)


def _plain_stats(roles: Roles, free: dict[int, str], has_marks: bool) -> set[int]:
    """One such name may be a parameter's. In company, or beside Turing's index, it is not."""
    found = {at for at, name in free.items() if name in _STATS}
    if has_marks:
        is_brms = "lp__" in free.values()
        return {at for at, name in free.items() if name == "lprior" and is_brms}
    is_turing = {"iteration", "chain"} <= {_folded(roles.names[at]) for at in roles.special}
    sure = {"diverging", "divergent", "numerical_error", "logjoint"}
    if is_turing:
        sure.add("lp")
    return found if len(found) > 1 or any(free[at] in sure for at in found) else set()


def _as_stat(name: str) -> str:
    variable = spelling.parts_of(name)[0]
    return name if is_stat(variable) else f"{variable}__{name[len(variable) :]}"


def misread(names: list[str]) -> set[int]:
    """The columns of an export that some cells would make into something else."""
    roles = find_roles(names, lambda _: ["0", "1", "2"], {}, "")
    flags = {*_PLAIN["warmup"], *(name for each in _RESERVED.values() for name in each)}
    return {
        at
        for at, name in enumerate(names)
        if roles.stored.get(at) != name or _folded(name) in flags or number_in(name) is not None
    }
