"""`jax.jit` with a bounded cache, and dispatch between NumPy and compiled code."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import get_jax_leaves
from jboot._core.devices import get_device, target_device
from jboot._core.jaxprs import summarize_jaxpr
from jboot._core.tracing import is_under_transformation

# Every compiled kernel uses memory maps, and Linux allows a process 65,530. The cache therefore
# bounds the total number of equations, and charges each entry a fixed overhead.
MAX_CACHED_EQUATIONS, _ENTRY_OVERHEAD = 100_000, 400
# These shorten compilation without slowing jboot's programs.
COMPILER_OPTIONS: dict[str, dict[str, int]] = {
    "cpu": {"xla_backend_optimization_level": 1},
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}


class CacheEntry:
    """A function for one signature of its arguments. Evicting it frees its compiled code."""

    def __init__(self, function: Callable[..., Any], static_argnums: tuple[int, ...]) -> None:
        # JAX's caches are weakly keyed on this wrapper, which only the entry references.
        wrapper = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        self.jitted = jax.jit(wrapper, static_argnums=static_argnums)
        self.jitted_by_platform = {  # JAX accepts compiler options only on the outermost jit
            platform: jax.jit(wrapper, static_argnums=static_argnums, compiler_options=options)
            for platform, options in COMPILER_OPTIONS.items()
        }
        self.programs: dict[Any, Any] = {}  # for callers that compile ahead of time
        self.size = _ENTRY_OVERHEAD


_cache: OrderedDict[Any, CacheEntry] = OrderedDict()
_cache_lock = threading.Lock()


def get_cache_entry(
    function: Callable[..., Any], static_argnums: tuple[int, ...], *args: Any, **kwargs: Any
) -> CacheEntry:
    """Return the entry for these arguments, evicting the least recently used ones if needed."""
    dynamic_args = [value for index, value in enumerate(args) if index not in static_argnums]
    leaves, structure = jax.tree.flatten((dynamic_args, kwargs))
    types = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
    cache_key = function, tuple(args[index] for index in static_argnums), types, structure
    with _cache_lock:
        if entry := _cache.get(cache_key):
            _cache.move_to_end(cache_key)
            return entry
    entry = CacheEntry(function, static_argnums)
    entry.size += summarize_jaxpr(entry.jitted.trace(*args, **kwargs).jaxpr).equation_count
    with _cache_lock:
        total_size = entry.size + sum(other.size for other in _cache.values())
        while total_size > MAX_CACHED_EQUATIONS and _cache:
            total_size -= _cache.popitem(last=False)[1].size
        _cache[cache_key] = entry
    return entry


def jit_with_cache[**P, T](*static_argnums: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator like `jax.jit` that uses the bounded cache and the compiler options."""

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call_jitted(*args: P.args, **kwargs: P.kwargs) -> T:
            if is_under_transformation():
                entry = get_cache_entry(function, static_argnums, *args, **kwargs)
                return entry.jitted(*args, **kwargs)
            with target_device(device := get_device(args, kwargs)):
                entry = get_cache_entry(function, static_argnums, *args, **kwargs)
                return entry.jitted_by_platform.get(device.platform, entry.jitted)(*args, **kwargs)

        return call_jitted

    return decorate_function


def dispatch_by_array_type[**P, T](*static: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that runs a function in NumPy, or jitted if it is given a JAX array."""

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jit_with_cache(*static)(function)

        @functools.wraps(function)
        def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
            selected = jitted if get_jax_leaves(*args, *kwargs.values()) else function
            with np.errstate(all="ignore"):
                return selected(*args, **kwargs)

        return dispatch_call

    return decorate_function
