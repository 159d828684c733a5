"""The one link from `ZarrTrace` to PyMC."""


class PyMCLink:
    pass
