"""Putting back the random numbers that evaluating a model has used up."""

import gc
import random
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

type Rewinds = list[Callable[[], object]]


def global_rewinds() -> Rewinds:
    """Calls that put the libraries' own generators back to where they are now."""
    rewinds: Rewinds = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state(legacy=False)),
    ]
    if torch := sys.modules.get("torch"):
        rewinds.append(partial(torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            rewinds.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    return rewinds


def private_rewinds() -> Rewinds:
    """The same for every generator object in this process, as a model may hold one anywhere."""
    kinds = {random.Random, np.random.RandomState, *np.random.BitGenerator.__subclasses__()}
    rewinds: Rewinds = []
    for each in [each for each in gc.get_objects() if type(each) in kinds]:
        if isinstance(each, random.Random):
            rewinds.append(partial(each.setstate, each.getstate()))
        elif isinstance(each, np.random.RandomState):  # it also holds a spare normal number
            rewinds.append(partial(each.set_state, each.get_state(legacy=False)))
        else:
            rewinds.append(partial(setattr, each, "state", each.state))
    return rewinds
