"""Converts the data of a `bootstrap` call, and creates its jitted or host experiment."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, get_jax_leaves
from jboot._core.dataframes import get_dtype_name
from jboot._core.functions import get_shapes
from jboot._core.precision import cast_host_array, needs_x64, use_x64
from jboot._core.pytree import flatten_tree
from jboot._core.runner import Runner
from jboot._core.status import OK, require
from jboot._core.tracing import copy_to_host, is_under_transformation
from jboot._core.validation import as_floats, as_numbers
from jboot._resampling.calling import get_library, is_library_reduction
from jboot._resampling.columns import convert_frames, drop_unread_columns
from jboot._resampling.data import (
    convert_samples,
    has_frames,
    is_array_like,
)
from jboot._resampling.experiment import Experiment, Resampler, get_full_arguments
from jboot._resampling.groups import Cluster
from jboot._resampling.host import (
    HostExperiment,
    HostFunction,
    compile_for_each_length,
)
from jboot._resampling.host_data import copy_host_data
from jboot._resampling.host_draws import HostResampler
from jboot._resampling.order_statistics import call_with_weights
from jboot._resampling.schemes import Iid, Parametric, Scheme, runs_user_code

ARRAY_LIBRARIES = ("jax", "numpy", "jboot")  # whose functions take a frame as a matrix


class Request(NamedTuple):
    """The validated arguments of `bootstrap`, except the data."""

    key_data: Array
    statistic: Callable[..., PyTree]
    standard_error: Callable[..., PyTree] | None
    scheme: Scheme
    weighted: bool
    nan_policy: str
    runner: Runner
    original_statistic: Callable[..., PyTree]  # before `adapt_arguments`

    def evaluate_functions(self, data: PyTree) -> list[PyTree]:
        arguments = get_full_arguments(data, self.scheme, self.weighted)
        return [f(*arguments) for f in (self.statistic, self.standard_error) if f is not None]


class Prepared(NamedTuple):
    experiment: Any
    scheme: Scheme
    data: PyTree  # with the structure of the experiment's data, and the user's series as leaves
    x64: bool
    status: Array = OK


def _check_scheme_weights(request: Request, scheme: Scheme) -> None:
    message = "Parametric needs weighted=False"
    require(not (request.weighted and isinstance(scheme, Parametric)), message)
    is_cluster = isinstance(scheme, Cluster)  # the host can draw whole clusters of unequal size
    runs_on_host = is_cluster and not is_under_transformation() and request.runner.mesh is None
    require(
        request.weighted or runs_on_host or not scheme.needs_weights,
        f"scheme {type(scheme).__name__}{' under jit or on a mesh,' * is_cluster} needs "
        f"weighted=True and a statistic(data, weights): {scheme.needs_weights}",
    )


def _retry_with_integers[T](function: Callable[[bool], T]) -> T:
    """Pass False, for integers as floats; if that fails, as it does for an index, pass True."""
    with contextlib.suppress(TypeError, IndexError, ValueError):
        return function(False)
    return function(True)


def _holds_integers(array: Array, leaf: Any) -> bool:
    """A nullable integer `leaf` counts, although its missing values make `array` float."""
    return array.dtype.kind in "iu" or get_dtype_name(leaf).startswith(("int", "uint"))


def _trace_all_columns(request: Request, data: PyTree, keeps_integers: bool) -> Any:
    """Return the jaxpr that shows which columns the functions read."""
    leaves, structure = flatten_tree(data, is_array_like)
    shapes = []
    for leaf in leaves:
        head = as_numbers(leaf[:64], "data")
        dtype = int if keeps_integers and _holds_integers(head, leaf) else float
        shape = len(leaf), *head.shape[1:]
        shapes.append(jax.ShapeDtypeStruct(shape, bool if head.dtype == bool else dtype))
    with use_x64(True):
        trace = jax.make_jaxpr(request.evaluate_functions)
        return trace(get_shapes(structure.unflatten(shapes))).jaxpr


def prepare_jitted(request: Request, data: Any, is_location: bool) -> Prepared:
    scheme = request.scheme
    if get_library(request.original_statistic) not in ARRAY_LIBRARIES and has_frames(data):
        data = convert_frames(data)
        if not runs_user_code(scheme) or type(scheme).indices is not Scheme.indices:
            jaxpr = _retry_with_integers(functools.partial(_trace_all_columns, request, data))
            data = drop_unread_columns(data, jaxpr)
    arrays, row_mask, status = convert_samples(data, scheme, request.nan_policy)
    if is_location and arrays.dtype.kind != "f":
        arrays = as_floats(arrays, "data")
    scheme, x64 = scheme.prepare(arrays, row_mask), needs_x64(arrays)
    if is_location and (request.weighted or scheme.needs_weights):
        statistic = functools.partial(call_with_weights, request.statistic)
        request = request._replace(statistic=statistic, weighted=True)
    _check_scheme_weights(request, scheme)

    def create_experiment(keeps_integers: bool) -> Any:
        def cast_leaf(path: Any, array: Array, leaf: Any) -> Array:
            is_index = keeps_integers and _holds_integers(array, leaf)
            return cast_host_array(array, f"data{jax.tree_util.keystr(path)}", is_index)

        cast = jax.tree.map_with_path(cast_leaf, arrays, data)
        functions = request.statistic, request.standard_error
        if scheme.needs_weights and not request.weighted:  # the resamples differ in length
            cast = copy_to_host(cast, widen=False)
            statistic, error = (f and compile_for_each_length(f, cast) for f in functions)
            return _create_host_experiment(request, cast, scheme, statistic, error)
        resampler = Resampler(request.key_data, cast, scheme, request.weighted)
        experiment = Experiment.from_functions(resampler, *functions)
        is_immutable = is_location and type(scheme) is Iid and request.standard_error is None
        return experiment if is_immutable else experiment.trace_functions()

    with use_x64(x64):
        return Prepared(_retry_with_integers(create_experiment), scheme, data, x64, status)


def _create_host_experiment(
    request: Request, data: PyTree, scheme: Scheme, statistic: Any, error: Any
) -> HostExperiment:
    resampler = HostResampler(request.key_data, data, scheme, request.weighted)
    statistic = HostFunction.from_arguments(statistic, resampler.copy_arguments())
    error = error and HostFunction.from_arguments(error, resampler.copy_arguments())
    message = "standard_error must return one number for each component of the statistic"
    require(not error or error.layout.size == statistic.layout.size, message)
    return HostExperiment(resampler, statistic, error, request.runner)


def prepare_on_host(request: Request, data: Any, vectorized: bool | None) -> Prepared:
    require(not is_under_transformation(), "jit=False needs an eager call, not jit or simulate")
    require(request.runner.mesh is None, "jit=False runs in this process, and takes no mesh")
    with use_x64(x64 := jax.enable_x64.value or not get_jax_leaves(data)):
        arguments = request.scheme, request.nan_policy, request.evaluate_functions
        data, row_mask = copy_host_data(data, *arguments)
        _check_scheme_weights(request, scheme := request.scheme.prepare(data, row_mask))
        are_vectors = all(len(x.shape) == 1 and not np.ma.isMA(x) for x in jax.tree.leaves(data))
        are_vectors &= not request.weighted
        require(are_vectors or not vectorized, "vectorized=True needs vectors, and weighted=False")
        function = request.original_statistic
        is_reduction = vectorized is None and are_vectors and is_library_reduction(function)
        data = jax.tree.map(np.asarray, data) if vectorized or is_reduction else data
        functions = request.statistic, request.standard_error
        experiment = _create_host_experiment(request, data, scheme, *functions)
    # An array-valued function may return rows, which could be mistaken for resamples.
    is_reduction &= not any(experiment.statistic.layout.tree.shapes)
    experiment.statistic.is_vectorized = bool(vectorized or is_reduction)
    experiment.statistic.is_thread_safe = is_reduction and get_library(function) == "numpy"
    return Prepared(experiment, scheme, data, x64)
