"""The identity and size of a traced program, read through `jax.extend.core`.

Lowered text would identify a program too. But lowering a Monte Carlo experiment takes over 30
times as long as tracing it again, and the text can omit arrays and derivative rules.
"""

import dataclasses
import enum
import hashlib
import math
import re
import types
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.linear_util import WrappedFun

from jboot._core.tracing import is_key, is_traced

_PRINTABLE_TYPES = (str, int, float, complex, type(None), enum.Enum, np.dtype, np.generic)
_summaries: weakref.WeakKeyDictionary[Any, JaxprSummary] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class JaxprSummary:
    """Programs with equal `digest` and `objects` compute equal values."""

    digest: str = ""  # of the operations and constants; equal in all processes
    objects: list[Any] = dataclasses.field(default_factory=list)  # such as callbacks
    derivative_rules: list[Any] = dataclasses.field(default_factory=list)
    equation_count: int = 0
    max_array_bytes: int = 1


def serialize_array(value: Any) -> bytes:
    """Return the dtype, shape and contents of an array or key."""
    value = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return f"{value.dtype}{value.shape}".encode() + value.tobytes()


def _describe_parameter(value: Any, summary: JaxprSummary, functions: list[Any]) -> str:
    """Return the text of an equation's parameter, and record what text cannot identify."""
    if isinstance(value, _PRINTABLE_TYPES):
        return repr(value)
    if isinstance(value, np.ndarray):
        return serialize_array(value).hex()
    if isinstance(value, tuple | list | frozenset):
        texts = [_describe_parameter(member, summary, functions) for member in value]
        return str(sorted(texts) if isinstance(value, frozenset) else texts)
    if isinstance(value, WrappedFun | types.FunctionType):
        functions.append(value)
        return "function"
    if isinstance(value, Jaxpr | ClosedJaxpr):
        inner = summarize_jaxpr(value)
        summary.objects += inner.objects
        summary.derivative_rules += inner.derivative_rules
        summary.equation_count += inner.equation_count
        summary.max_array_bytes = max(summary.max_array_bytes, inner.max_array_bytes)
        return inner.digest
    summary.objects.append(value)
    # Some operations, such as `lax.custom_root`, hold their body in an attribute of a parameter.
    attributes = getattr(value, "__dict__", {}).values()
    if bodies := [member for member in attributes if isinstance(member, Jaxpr | ClosedJaxpr)]:
        return _describe_parameter(bodies, summary, functions)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def summarize_jaxpr(closed_jaxpr: Any) -> JaxprSummary:
    """Summarise a jaxpr and those nested in it. The result is cached while the jaxpr lives."""
    if summary := _summaries.get(closed_jaxpr):
        return summary
    jaxpr, variable_ids = getattr(closed_jaxpr, "jaxpr", closed_jaxpr), dict[Any, str]()
    summary = JaxprSummary(equation_count=len(jaxpr.eqns))

    def describe_variable(variable: Any) -> str:
        if isinstance(variable, Literal):
            return serialize_array(variable.val).hex()
        if variable in variable_ids:
            return variable_ids[variable]
        variable_ids[variable] = str(len(variable_ids))
        return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"

    text = [describe_variable(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)]
    for equation in jaxpr.eqns:
        text += [str(equation.primitive), *map(describe_variable, equation.invars)]
        text += map(describe_variable, equation.outvars)
        functions, previous_count = list[Any](), summary.equation_count
        for name, value in sorted(equation.params.items()):
            text += [name, _describe_parameter(value, summary, functions)]
        # Where a nested program defines the value, a Python function can only define a derivative.
        has_body = summary.equation_count > previous_count
        (summary.derivative_rules if has_body else summary.objects).extend(functions)
        for aval in (v.aval for v in equation.outvars if hasattr(v.aval, "dtype")):
            byte_count = math.prod(aval.shape) * aval.dtype.itemsize
            summary.max_array_bytes = max(summary.max_array_bytes, byte_count)

    digest = hashlib.sha256(" ".join([*text, *map(describe_variable, jaxpr.outvars)]).encode())
    for constant in getattr(closed_jaxpr, "consts", ()):
        digest.update(b"" if is_traced(constant) else serialize_array(constant))
    summary.digest = digest.hexdigest()
    for items in (summary.objects, summary.derivative_rules):
        items[:] = {id(item): item for item in items}.values()
    return _summaries.setdefault(closed_jaxpr, summary)
