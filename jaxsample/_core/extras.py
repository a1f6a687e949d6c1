"""Import an optional dependency, or say how to install it."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from the extra jaxsample[{extra}]. In a clone of jaxsample, "
            f'run: pip install ".[{extra}]"'
        ) from error
