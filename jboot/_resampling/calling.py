"""How a statistic takes its data: as one argument or, as in SciPy, as one per member of a tuple."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jboot._core.arrays import PyTree
from jboot._core.functions import get_signature
from jboot._resampling.columns import COLUMNS_ADVICE
from jboot._resampling.data import is_array_like

_TRACING_ADVICE = (
    "statistic cannot be traced by JAX: pass jit=False to call it on the host; or write it with "
    "jax.numpy, not NumPy, SciPy or pandas, and replace `if` and boolean indexing by jnp.where"
)


def get_library(function: Callable[..., Any]) -> str:
    """Return the top-level package that defines `function`, or the function in a partial."""
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]


def _get_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return dict(get_signature(function).parameters)
    except TypeError, ValueError:  # some built-in functions have no signature
        return {}


def is_library_reduction(function: Callable[..., Any]) -> bool:
    """Return whether NumPy or SciPy defines `function` with an `axis` along which rows lie."""
    name = getattr(getattr(function, "func", function), "__name__", "")
    has_row_axis = "axis" in _get_parameters(function) and name != "spearmanr"  # it has variables
    return has_row_axis and get_library(function) in ("numpy", "scipy")


def adapt_arguments(function: Callable[..., PyTree], data: Any, weighted: bool) -> Any:
    """Return `function` as one of `(data)` or `(data, weights)`, according to its signature."""
    parameters = _get_parameters(function)
    names, axis = list(parameters), parameters.get("axis")
    leading = [parameters[name] for name in names[: names.index("axis") if axis else None]]
    positional = [p for p in leading if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required_count = sum(p.default is p.empty for p in positional) - weighted
    member_count = len(data) if isinstance(data, tuple | list) and not is_array_like(data) else 0
    # A function with `axis` may take optional arrays, as in `spearmanr(a, b=None, axis=0)`.
    array_count = sum(p.default is p.empty or p.default is None for p in positional) - weighted
    has_capacity = member_count <= array_count or any(p.kind is p.VAR_POSITIONAL for p in leading)
    unpacks = required_count <= member_count and has_capacity and names[:2] != ["data", "weights"]
    unpacks = unpacks and (required_count > 1 or bool(axis and member_count))
    if required_count > 1 and not unpacks:
        expected = ", ".join(p.name for p in positional[:required_count])
        raise ValueError(
            f"statistic takes {required_count} arguments: pass data=({expected}), with "
            "scheme=Independent() unless their rows are pairs; for weights, pass weighted=True"
        )
    if axis and axis.default is axis.empty:
        function = functools.partial(function, axis=0)
    return functools.partial(_call_unpacked, function) if unpacks else function


def _call_unpacked(
    function: Callable[..., PyTree], data: Any, *weights: Any, **options: Any
) -> Any:
    return function(*data, *weights, **options)


@contextlib.contextmanager
def explain_statistic_errors(data: Any) -> Iterator[None]:
    """Convert common errors of a statistic's first call into messages that name the fix."""
    try:
        yield
    except Exception as error:
        message, is_value_error = str(error).partition("\n")[0], isinstance(error, ValueError)
        if isinstance(data, tuple) and "tuple" in message and not is_value_error:
            names = ", ".join(f"x{index}" for index in range(len(data)))
            advice = "pass x, not (x,)" if len(data) == 1 else f"write `lambda {names}:`"
            raise ValueError(f"statistic received its data as one tuple; {advice}") from error
        if "Columns" in message and not is_value_error:
            suffix = "" if COLUMNS_ADVICE in message else f": {COLUMNS_ADVICE}"
            raise ValueError(message.rstrip(".") + suffix) from error
        # SciPy and scikit-learn raise errors of their own, which name the argument's type.
        names_jax_type = jax.core.Tracer.__name__ in message or "JAX array" in message
        if names_jax_type or isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            raise ValueError(_TRACING_ADVICE) from error
        if message.startswith("data") and message.endswith("use jboot.formula"):
            raise ValueError(message.replace("use jboot.formula", "pass jit=False")) from None
        raise
