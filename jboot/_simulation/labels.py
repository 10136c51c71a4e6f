"""Labels that identify a setting's value in any process. They are part of checkpoint format 1."""

import ast
import contextlib
import dataclasses
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jboot._core.jaxprs import serialize_array
from jboot._resampling.blocks import CircularBlock, MovingBlock, Stationary

# Format 1 identifies jboot's own objects by these modules, wherever the objects are now.
_STORED_MODULES = {
    name: f"jboot.{module}"
    for module, names in {
        "boundary.status": "BootstrapWarning Status explain",
        "boundary.summary": "Summary",
        "resampling.block_length": "optimal_block_length",
        "resampling.engine": "bootstrap",
        "resampling.intervals": "Interval",
        "resampling.modes": "SecondMode",
        "resampling.result": "BootstrapResult",
        "resampling.schemes.base": "Iid Independent Scheme",
        "resampling.schemes.blocks": "CircularBlock MovingBlock Stationary",
        "resampling.schemes.for_fits": "Linearised Residual Wild",
        "resampling.schemes.groups": "Cluster Stratified",
        "resampling.schemes.other_draws": "Bayesian MOutOfN Parametric Subsampling",
        "robust.estimators": "lts lws soft_lws",
        "robust.fit": "RegressionFit",
        "robust.loss": "lws_loss",
        "robust.path": "TrimmingPath trimming_path",
        "robust.wald": "HypothesisTest",
        "robust.weights": "RankWeights",
        "simulation.checkpoint": "load_checkpoint",
        "simulation.coverage": "Coverage coverage",
        "simulation.performance": "performance",
        "simulation.runner": "simulate",
    }.items()
    for name in names.split()
}
_STORED_BLOCK_FIELDS = (None, 1, False)  # follow `block_length` in format 1


def _serialize_value(value: Any, ancestors: tuple[int, ...] = ()) -> str:
    """Describe a value's contents, independently of addresses and of the order of sets."""

    def join_parts(*parts: Any) -> str:
        return f"({','.join(_serialize_value(part, (*ancestors, id(value))) for part in parts)})"

    if id(value) in ancestors:
        return "..."
    if isinstance(value, np.generic):
        return _serialize_value(value.item())
    if type(value) in (type(None), bool, int, float, complex, str, bytes):
        return repr(value)
    if isinstance(value, np.ndarray | jax.Array):
        is_object = value.dtype == object
        return join_parts(value.tolist()) if is_object else _hash_bytes(serialize_array(value))
    if type(value) in (tuple, list):
        return type(value).__name__ + join_parts(*value)
    if type(value) in (dict, frozendict, set, frozenset):
        return str(sorted(map(join_parts, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, types.CodeType):
        return join_parts(value.co_name, value.co_code, value.co_consts, value.co_names)
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    is_importable = isinstance(name, str) and getattr(sys.modules.get(module), name, None) is value
    if is_importable or isinstance(value, type | types.ModuleType):
        is_internal = str(module).startswith("jboot._")
        return f"{_STORED_MODULES.get(name, module) if is_internal else module}.{name}"
    if isinstance(value, types.FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return join_parts(value.__code__, closure, value.__defaults__, value.__kwdefaults__)
    if hasattr(value, "__wrapped__"):
        return join_parts(type(value), value.__wrapped__)
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        is_block = isinstance(value, MovingBlock | CircularBlock | Stationary)
        return join_parts(type(value), *fields, *_STORED_BLOCK_FIELDS * is_block)
    try:
        reduced = value.__reduce_ex__(4)  # how pickle would rebuild it
    except Exception:  # locks, files and the like raise various types
        return join_parts(type(value))
    return join_parts(*(list(part) if isinstance(part, Iterator) else part for part in reduced))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def create_label(value: Any) -> str:
    """Return a Python literal's source text, or else "<name digest>"."""
    value = value.item() if isinstance(value, np.generic) else value
    content = _serialize_value(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        text = repr(value)
        is_stable = type(value) is str or "{" not in text  # a set's order depends on the process
        if is_stable and _serialize_value(parse_label(text)) == content:
            return text
    return f"<{getattr(value, '__name__', type(value).__name__)} {_hash_bytes(content.encode())}>"


def parse_label(label: str) -> Any:
    """Return the literal that has this label or, for any other value, the label itself."""
    if label in ("inf", "-inf", "nan"):
        return float(label)
    return label if label.startswith("<") else ast.literal_eval(label)


def get_directory_name(labels: dict[str, str]) -> str:
    """Return the name of the directory of the cell with these labels, in any order."""
    return f"cell-{_hash_bytes(ascii(sorted(labels.items())).encode())}"
