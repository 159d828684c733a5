"""PyMC. Sampling needs nothing from here: pass `trace=ZarrTrace(path)` to `pm.sample`."""

__all__: list[str] = []
