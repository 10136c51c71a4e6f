"""Tables of results, rendered as text, HTML or a data frame."""

import abc
import dataclasses
import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jboot._core.arrays import Array, get_jax_leaves
from jboot._core.extras import import_extra
from jboot._core.status import explain
from jboot._core.tracing import copy_to_host, is_traced

_MAX_DISPLAYED_ROWS = 120


class UpperBound(float):
    """A value that is known only to be below this number. It prints as such in any format."""

    @classmethod
    def from_floor(cls, floor: float) -> UpperBound:
        """Round up to two digits, so that the bound still holds."""
        unit = 10.0 ** (math.floor(math.log10(floor)) - 1)
        return cls(f"{math.ceil(floor / unit * (1 - 1e-6)) * unit:.2g}")

    def __repr__(self) -> str:
        return f"<{float(self):.2g}"

    def __format__(self, _: str) -> str:
        return repr(self)


@dataclasses.dataclass(frozen=True, repr=False)
class TextTable(abc.ABC):
    """A table that renders as text and HTML."""

    title: str
    facts: Mapping[str, str]

    @abc.abstractmethod
    def _format_cells(self) -> list[list[str]]: ...

    def __repr__(self) -> str:
        cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in cells
        ]
        return "\n".join([self.title, *table, *(f"{k}: {v}" for k, v in self.facts.items())])

    def _repr_html_(self) -> str:
        head, *body = [[html.escape(cell) for cell in row] for row in self._format_cells()]
        rows = "".join(
            f"<tr><th>{row[0]}</th>{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>"
            for row in body
        )
        facts = "<br>".join(html.escape(f"{k}: {v}") for k, v in self.facts.items())
        # The classes stop notebooks from typesetting dollar signs in names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>'
            f"<table><thead><tr>{''.join(f'<th>{cell}</th>' for cell in head)}</tr></thead>"
            f"<tbody>{rows}</tbody></table><p>{facts}</p></div>"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(TextTable):
    """The table that `summary()` returns. Print it, display it, or call `to_frame()`.

    Attributes:
        title: The heading.
        facts: The notes below the table, by label.
        rows: The row labels.
        columns: The columns by label, as NumPy arrays.
        floors: By column, the smallest resolvable value. A value at its floor prints as a bound.

    Example:
        >>> import jboot
        >>> list(jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6]).summary().columns)
        ['estimate', 'std. error', 'low', 'high']
    """

    rows: Sequence[str]
    columns: Mapping[str, Any]
    floors: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        columns = {label: copy_to_host(np.asarray(x)) for label, x in self.columns.items()}
        object.__setattr__(self, "columns", columns)

    def _mark_bounds(self) -> dict[str, Any]:
        """Return the columns, with an `UpperBound` for each value at its floor."""
        columns = dict(self.columns)
        for label in self.floors.keys() & columns.keys():
            values, floors = np.broadcast_arrays(columns[label], self.floors[label])
            is_bound = (values > 0) & (values <= floors * (1 + 1e-6)) & (floors < 1)
            if is_bound.any():
                columns[label] = values.astype(object)
                columns[label][is_bound] = np.frompyfunc(UpperBound.from_floor, 1, 1)(
                    floors[is_bound]
                )
        return columns

    def _format_cells(self) -> list[list[str]]:
        cells, columns = [["", *self.columns]], self._mark_bounds()
        for index, name in enumerate(self.rows[:_MAX_DISPLAYED_ROWS]):
            values = {label: column[index] for label, column in columns.items()}
            digits = choose_digits(values)
            cells.append([name, *(f"{v:.{digits.get(label, 4)}g}" for label, v in values.items())])
        if (hidden_count := len(self.rows) - _MAX_DISPLAYED_ROWS) > 0:
            cells.append([f"({hidden_count} more)", *[""] * len(self.columns)])
        return cells

    def to_frame(self) -> Any:
        """Convert the table to pandas.

        Returns:
            A data frame of `columns`, indexed by `rows`. A value at its floor is a float that
            prints and exports as a bound, such as "<0.002".

        Example:
            >>> import jboot
            >>> jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6]).summary().to_frame().shape
            (1, 4)
        """
        return import_extra("pandas", "pandas").DataFrame(
            self._mark_bounds(), index=list(self.rows)
        )


def choose_digits(row: Mapping[str, float]) -> dict[str, int]:
    """Return enough digits to distinguish an estimate from its interval's ends at any offset."""
    value, error = abs(row.get("estimate", 0.0)), row.get("std. error", 0.0)
    if not (0 < error < value < np.inf):
        return {}
    digits = int(np.clip(np.log10(value / error) + 3, 4, 15))
    return dict.fromkeys(("estimate", "low", "high"), digits)


def format_repr(name: str, status: Array, **fields: Any) -> str:
    """Return a result's one-line repr."""
    if is_traced(status, fields) or not hasattr(status, "dtype"):
        return f"{name}(<traced>)"
    with np.printoptions(precision=4, threshold=8, edgeitems=2):
        texts = [f"{label}={_format_value(value)}" for label, value in fields.items()]
    return f"{name}({', '.join(texts)}, status={explain(status)!r})"


def _format_value(value: Any) -> str:
    value = copy_to_host(value) if get_jax_leaves(value) else value
    return f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
