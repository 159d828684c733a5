"""Rounding and showing a summary as ArviZ does, at a cost that a million rows can bear.

A long table does not load `arviz_stats`, which takes as long as summarising 10,000 parameters.
"""

from types import ModuleType

import numpy as np
import pandas as pd
import wrapt
from arviz_base import rcParams

# Up to here a table is of ArviZ's own class, which holds the text of every cell.
_MOST_ROWS_FORMATTED_AT_ONCE = 200
# Powers of ten up to here are exact in float64.
_EXACT_DIGITS = 22


def rounded(values: np.ndarray, precision: int | str | None) -> np.ndarray:
    """ArviZ's `round_num` of every value: decimals if an integer, significant figures if "2g"."""
    flat = values.ravel()
    with np.errstate(all="ignore"):
        if isinstance(precision, int):
            digits = np.full(flat.shape, float(precision))
        elif isinstance(precision, str) and precision.endswith("g"):
            digits = int(precision[:-1]) - 1 - _magnitudes(flat)
            flat = flat + 0.0  # Zero loses its sign.
        else:
            return values
        power = 10.0 ** np.abs(digits)
        scaled = np.where(digits >= 0, flat * power, flat / power)
        result = np.where(digits >= 0, np.rint(scaled) / power, np.rint(scaled) * power)
        # Scaling is inexact, which matters only this close to half way.
        clear = np.abs(np.abs(scaled % 1) - 0.5) > 1e-15 * np.abs(scaled)
    as_is = ~np.isfinite(flat) | (flat == 0)
    result[as_is] = flat[as_is]
    for i in np.flatnonzero(~as_is & ~(clear & (np.abs(digits) <= _EXACT_DIGITS))):
        result[i] = round(float(flat[i]), int(digits[i]))
    return result.reshape(values.shape)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    return np.floor(np.log10(np.abs(np.where(values, values, 1))))


def _texts(columns: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Every cell as ArviZ shows it: with the digits that its Monte Carlo error supports."""
    if not columns:
        return {}
    plain = rounded(np.stack(list(columns.values())), rcParams["stats.round_to"])
    result = {}
    for (name, values), short in zip(columns.items(), plain, strict=True):
        if name.startswith("ess_") or name == "min_ss":
            texts = [f"{value:.0f}" for value in (np.floor(values) + 0.0).tolist()]
        elif name == "r_hat":
            texts = [f"{value:.2f}" for value in values.tolist()]
        else:
            texts = [f"{value:g}" for value in short.tolist()]
        if (errors := columns.get(f"mcse_{name}")) is not None:
            decimals = -_magnitudes(2 * errors)
            for each in np.unique(decimals[np.isfinite(decimals)]).astype(int).tolist():
                rows = np.flatnonzero(decimals == each)
                # NumPy's rounding and Python's can differ half way, and here ArviZ has NumPy's.
                shown = values[rows] if each < 0 else np.round(values[rows], each)
                for row, value in zip(rows.tolist(), shown.tolist(), strict=True):
                    texts[row] = format(value, ".2e" if each < 0 else "g")
            for row in np.flatnonzero(errors == 0).tolist():  # ArviZ shows a constant 0.5 as 0
                texts[row] = f"{values[row]:g}"
        result[name] = texts
    return result


def _float_columns(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """The columns that can be formatted: those of floats, with a name of their own."""
    repeated = table.columns.duplicated(keep=False)
    return {
        str(name): column.to_numpy(float)
        for (name, column), is_repeated in zip(table.items(), repeated, strict=True)
        if column.dtype.kind == "f" and not is_repeated
    }


def for_display(table: pd.DataFrame) -> pd.DataFrame:
    """Full-precision numbers that print with the digits their Monte Carlo error supports."""
    if len(table) <= _MOST_ROWS_FORMATTED_AT_ONCE and table.index.is_unique:
        from arviz_stats.summary import SummaryDataFrame

        rows, texts = table.index.tolist(), _texts(_float_columns(table))
        cells = {name: dict(zip(rows, each, strict=True)) for name, each in texts.items()}
        return SummaryDataFrame(table, fmt_map={name: cells.get(name, {}) for name in table})
    return LongSummary(table)


class LongSummary(pd.DataFrame):
    """A summary that formats rows when they are shown, and prints only as many as pandas would."""

    @property
    def _constructor(self) -> type:
        return LongSummary

    def transpose(self, *args: object, **kwargs: object) -> pd.DataFrame:
        return pd.DataFrame(self).transpose(*args, **kwargs)

    def _display_df(self) -> pd.DataFrame:
        numbers = pd.DataFrame(self).reset_index(drop=True).rename(columns=str)
        shown = numbers.astype(object)
        for name, texts in _texts(_float_columns(numbers)).items():
            shown[name] = pd.Series(texts, dtype=object)
        return shown.set_axis(self.index).set_axis(self.columns, axis=1)

    def _abridged(self, method: str) -> tuple[str, str]:
        """The first and last rows through `to_string` or `to_html`, and a line about the size."""
        limit = pd.get_option("display.max_rows")
        if limit is None or len(self) <= limit:
            return getattr(self, method)(), ""
        shown = max(2, min(limit, pd.get_option("display.min_rows") or limit))
        each = min(shown // 2 + 1, len(self) // 2)
        ends = self.iloc[np.r_[: each + 1, len(self) - each : len(self)]]
        size = f"[{len(self)} rows x {len(self.columns)} columns]"
        return getattr(ends, method)(max_rows=shown), size

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, self._abridged("to_string")))

    def _repr_html_(self) -> str:
        return "\n".join(self._abridged("to_html"))

    def to_string(self, *args: object, **kwargs: object) -> str | None:
        return self._display_df().to_string(*args, **kwargs)

    def to_html(self, *args: object, **kwargs: object) -> str | None:
        return self._display_df().to_html(*args, **kwargs)

    def to_latex(self, *args: object, **kwargs: object) -> str | None:
        return self._display_df().to_latex(*args, **{"escape": True, **kwargs})


def _join_arviz(module: ModuleType) -> None:
    """A program that can name ArviZ's class finds that every summary is one."""
    LongSummary.__bases__ = (module.SummaryDataFrame,)


wrapt.register_post_import_hook(_join_arviz, "arviz_stats.summary")
