"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this call requires {module.split('.')[0]}, which jboot's '{extra}' extra installs: "
            f'run `pip install ".[{extra}]"` in the jboot checkout'
        ) from error
