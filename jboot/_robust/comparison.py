"""`compare`: a table of several fits."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jboot._core.arrays import KeyLike
from jboot._core.extras import import_extra
from jboot._core.status import require
from jboot._core.summary import Summary, TextTable, choose_digits
from jboot._robust.fit import RegressionFit
from jboot._robust.hypothesis import index_names

_FOOTER_FACTS = ("scale", "R²", "outliers")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # `\\` would read them as arguments
    | dict.fromkeys("\r\n", " ")
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "²": r"\textsuperscript{2}"}
)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(TextTable):
    """The table that `compare` returns. Print it, display it, or convert it.

    Attributes:
        title: The heading.
        facts: The notes below the table, by label.
        rows: The names of the coefficients that are shown.
        summaries: Each fit's summary, by label.
    """

    rows: tuple[str, ...]
    summaries: Mapping[str, Summary]

    def _format_cells(self) -> list[list[str]]:
        summaries, cells = self.summaries.values(), [["", *self.summaries]]
        for name in self.rows:
            estimates, errors = zip(*(_format_estimate(x, name) for x in summaries), strict=True)
            cells += [[name, *estimates], ["", *errors]]
        return cells + [[fact, *(x.facts[fact] for x in summaries)] for fact in _FOOTER_FACTS]

    def to_frame(self) -> Any:
        """Convert the table to pandas.

        Returns:
            A data frame indexed by `rows`. Under each fit's label are the columns of its summary.

        Example:
            >>> import jboot
            >>> fit = jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11])
            >>> jboot.compare({"plain": fit}).to_frame()["plain", "estimate"].round(1).tolist()
            [-0.6, 2.2]
        """
        frames = {label: summary.to_frame() for label, summary in self.summaries.items()}
        return import_extra("pandas", "pandas").concat(frames, axis=1).loc[list(self.rows)]

    def to_latex(self) -> str:
        r"""Convert the table to LaTeX, with all names escaped.

        Returns:
            A `tabular` environment, which needs no package.

        Example:
            >>> import jboot
            >>> fit = jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11])
            >>> print(jboot.compare({"50%": fit}).to_latex().splitlines()[2].strip())
            & 50\% \\
        """
        head, *lines = (
            " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\"
            for row in self._format_cells()
        )
        count, split = len(self.summaries), -len(_FOOTER_FACTS)
        texts = (f"{label}: {text}".translate(_LATEX_ESCAPES) for label, text in self.facts.items())
        notes = [rf"\multicolumn{{{count + 1}}}{{l}}{{{text}}} \\" for text in texts]
        blocks = [rf"\begin{{tabular}}{{l{'r' * count}}}"], [head], lines[:split], lines[split:]
        return "\n\\hline\n".join(map("\n".join, [*blocks, [*notes, r"\end{tabular}"]]))


def _format_estimate(summary: Summary, name: str) -> tuple[str, str]:
    if name not in summary.rows:
        return "", ""
    row = {label: float(x[summary.rows.index(name)]) for label, x in summary.columns.items()}
    digits = choose_digits(row).get("estimate", 4)
    return f"{row['estimate']:.{digits}g}", f"({row['std. error']:.3g})"


def compare(
    fits: Mapping[str, RegressionFit],
    key: KeyLike = 0,
    *,
    hide: str | Iterable[str] = (),
    **options: Any,
) -> Comparison:
    """Tabulate several fits side by side, with standard errors in parentheses.

    Args:
        fits: The fits, by the label of their column. Coefficients are matched by name.
        key: A JAX random key or an integer seed.
        hide: Coefficients to leave out, or a formula's terms such as "C(firm)".
        **options: Those of `RegressionFit.summary`, such as `scheme`, for every fit.

    Returns:
        A table to print, display, or convert with `to_frame()` or `to_latex()`.

    Example:
        >>> import jboot
        >>> x, y = range(10), [0.1, 2, 4.1, 5.9, 8, 10.1, 11.9, 14, 16, 0]
        >>> fits = {"robust": jboot.mm(0, x, y), "plain": jboot.ols(x, y)}
        >>> jboot.compare(fits, hide="intercept").rows
        ('x1',)
    """
    is_valid = isinstance(fits, Mapping) and len(fits) > 0
    is_valid = is_valid and all(isinstance(fit, RegressionFit) for fit in fits.values())
    require(is_valid, "fits must be a dict from labels to linear fits, with at least one entry")
    terms, hidden = [hide] if isinstance(hide, str) else list(hide), set()
    indices = [(fit.names, index_names(fit._design)) for fit in fits.values()]
    for term in terms:
        matches = {names[k] for names, by_name in indices for k in by_name.get(term, ())}
        require(bool(matches), f"hide names {term!r}, which is no coefficient or term of any fit")
        hidden |= matches
    for names, _ in indices:
        require(
            len(set(names)) == len(names), f"coefficients must have distinct names; got {names}"
        )
    summaries = {str(label): fit.summary(key, **options) for label, fit in fits.items()}
    rows = dict.fromkeys(name for names, _ in indices for name in names if name not in hidden)
    facts = {"not shown": ", ".join(terms)} if terms else {}
    for label, summary in summaries.items():
        if summary.facts["status"] != "ok":
            facts[f"status of {label}"] = summary.facts["status"]
    return Comparison("Estimates (standard errors)", facts, tuple(rows), summaries)
