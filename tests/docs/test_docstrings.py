"""Each public name's docstring has every argument, the result, errors and an example that runs."""

import builtins
import contextlib
import doctest
import inspect
import pkgutil
import re
import tempfile
from importlib import import_module

import pytest

from tests.support import REPOSITORY, require, require_cmdstan, run_python
from tracestore import errors

SAMPLERS = pkgutil.iter_modules([REPOSITORY / "tracestore/samplers"])
MODULES = ["tracestore", "tracestore.adapter", "tracestore.testing"]
MODULES += [f"tracestore.samplers.{each.name}" for each in SAMPLERS if each.name[0] != "_"]
LIBRARIES = {"nutpie": ["nutpie", "pymc"], "stan": ["cmdstanpy"]}  # where not the module's name

RAISE_NOTHING = {
    *("TraceError", "TraceWarning", "adapter.Advance", "adapter.Commit", "adapter.Writer"),
    *("adapter.Run.progress", "adapter.Run.steps", "adapter.digest", "adapter.is_storable"),
    *("adapter.saves_warmup", "adapter.unkept", "samplers.emcee.Backend.has_blobs"),
    *("adapter.Start", "adapter.Start.metric", "adapter.Commit.draw", "adapter.Run.scratch"),
    *("adapter.Graph", "adapter.Known", "adapter.Probe"),
}
# Their `**` arguments have names that the user or another library chooses.
OPEN_ENDED = {
    *("adapter.check_counts", "samplers.numpyro.MCMC.run", "samplers.numpyro.MCMC.warmup"),
    *("samplers.pymc.sample", "samplers.pyro.MCMC.run", "samplers.stan.sample"),
    *("samplers.nutpie.sample", "samplers.blackjax.sample_sgmcmc"),
}
MADE_FOR_THE_USER = {
    "adapter.Commit",
    "adapter.Start",
    "adapter.Writer",
}  # their constructors are not public


def public_names(module_name):
    module = import_module(module_name)
    for name in dir(module) if module_name == "tracestore" else module.__all__:
        value, prefix = getattr(module, name), f"{module_name}.".removeprefix("tracestore.")
        if prefix and name == "ZarrTrace":
            continue  # checked once, at the top level
        yield prefix + name, value
        for member, each in vars(value).items() if inspect.isclass(value) else ():
            if member[0] != "_" and (callable(each) or isinstance(each, property)):
                yield f"{prefix}{name}.{member}", each


def entries(value, section):
    """The names before the colons of a section. Several may share an entry."""
    found = re.search(rf"^{section}:\n((?: .*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    lines = re.findall(r"^    (\S[^:]*): *\S|^    (\S[^:]*):$", found[1] if found else "", re.M)
    return [name.strip("* \n") for line in lines for name in "".join(line).split(",")]


def parameters_of(name, value):
    if inspect.isclass(value):
        own = vars(value).get("__call__") or vars(value).get("__init__")
        if own is None or name in MADE_FOR_THE_USER:
            return []
        value = own
    return [each for each in inspect.signature(value).parameters.values() if each.name != "self"]


def gaps_in(name, value):
    if not value.__doc__:
        yield "has no docstring"
    if not value.__doc__ or isinstance(value, property):
        return
    text, parameters = inspect.getdoc(value), parameters_of(name, value)
    taken, documented = [each.name for each in parameters], entries(value, "Args")
    if sorted(taken) != sorted(documented):
        yield f"its Args differ from its signature by {set(taken) ^ set(documented) or 'repeats'}"
    if any(each.kind is each.VAR_KEYWORD for each in parameters) and name not in OPEN_ENDED:
        yield "hides arguments behind **"
    has_result = not inspect.isclass(value) and value.__annotations__["return"] is not None
    if has_result and "\nReturns:\n" not in text:
        yield "has no Returns"
    if not entries(value, "Raises") and name not in RAISE_NOTHING:
        yield "has no Raises"
    for error in entries(value, "Raises"):
        if not ("." in error or hasattr(errors, error) or hasattr(builtins, error)):
            yield f"raises {error}, which does not exist"
    if "\nExample:\n" not in text or ">>> " not in text:
        yield "has no Example"


def failure_of_example(name, value):
    """It gets an empty folder and no names, so it must import and make all that it uses."""
    test, said = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, None), []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.FAIL_FAST
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=said.append)
    return "".join(said)


def check(module_name):
    faults = []
    for name, value in public_names(module_name):
        found = [*gaps_in(name, value)] or [*filter(None, [failure_of_example(name, value)])]
        faults += [f"{name}: {each}" for each in found]
    assert not faults, "\n".join(faults)


def marked(module_name):
    is_slow = module_name.startswith("tracestore.samplers")
    return pytest.param(module_name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("module_name", [marked(name) for name in MODULES])
def test_public_names_are_documented_and_their_examples_run(module_name):
    if module_name.startswith("tracestore.samplers."):
        sampler = module_name.rpartition(".")[2]
        for library in LIBRARIES.get(sampler, [sampler]):
            require_cmdstan() if library == "cmdstanpy" else require(library, load=False)
    if module_name.endswith(".netket"):  # importing it would change JAX for other tests
        run_python(f"from tests.docs.test_docstrings import check; check({module_name!r})")
    else:
        check(module_name)


def test_what_a_docstring_lacks_is_found():
    def careless(path, *, thin=1, **options) -> int:
        """Do something.

        Args:
            path, gone: Where.

        Raises:
            NoSuchError: Never.

        Example:
            >>> ts.open("run")
        """

    arguments, *others = gaps_in("careless", careless)
    assert all(name in arguments for name in ("thin", "options", "gone"))
    assert others == [
        "hides arguments behind **",
        "has no Returns",
        "raises NoSuchError, which does not exist",
    ]
    assert "name 'ts' is not defined" in failure_of_example("careless", careless)
