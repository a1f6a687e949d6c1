"""Imports point one way."""

import ast

import pytest

from tests.support import ROOT

FORBIDDEN = {
    "_core": ("base", "chains", "interop", "posterior", "spd"),
    "spd": ("chains", "interop", "posterior"),
    "chains": ("posterior", "spd"),
    "posterior": ("interop", "spd"),
    "posterior/kernels": ("chains", "posterior.adaptation", "posterior.planning"),
    "posterior/adaptation": ("posterior.planning",),
}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_package_imports_no_higher_layer(package):
    prefixes = tuple(f"jaxsample.{name}" for name in FORBIDDEN[package])
    imports = [
        (path.name, f"{node.module}.{alias.name}")
        for path in (ROOT / "jaxsample" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    assert imports and [pair for pair in imports if pair[1].startswith(prefixes)] == []
