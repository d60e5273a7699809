"""The typed stubs and the list of the public API must describe the package as it is built."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import shardwise as sw
from commands import ROOT
from shardwise import _core

STUBS = ast.parse((ROOT / "python/shardwise/_core.pyi").read_text())


def declared(body):
    kinds = (ast.FunctionDef, ast.ClassDef)
    return {node.name: node for node in body if isinstance(node, kinds)}


def members(node):
    """Those of a stub class, with what it inherits from others of the file."""
    bases = [declared(STUBS.body).get(ast.unparse(base)) for base in node.bases]
    return {k: v for base in bases if base for k, v in members(base).items()} | declared(node.body)


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters(node):
    """Names, with a "*" before the keywords and a "=" after those that have defaults."""
    args = node.args
    first_default = len(args.args) - len(args.defaults)
    plain = [arg.arg + "=" * (i >= first_default) for i, arg in enumerate(args.args)]
    keywords = [
        arg.arg + "=" * (default is not None)
        for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
    ]
    star = [f"*{args.vararg.arg}"] if args.vararg else ["*"] * bool(keywords)
    return plain + star + keywords + ([f"**{args.kwarg.arg}"] if args.kwarg else [])


def built_parameters(function):
    """The same, from the signature that pybind11 puts in the docstring."""
    text = function.__doc__.splitlines()[0].partition("(")[2].rpartition(") ->")[0]
    while (flat := re.sub(r"\[[^][]*\]|\([^()]*\)", "", text)) != text:
        text = flat
    return [part.partition(":")[0] + "=" * (" = " in part) for part in text.split(", ") if part]


def test_the_stubs_declare_what_the_extension_has():
    constants = [node.target.id for node in STUBS.body if isinstance(node, ast.AnnAssign)]
    assert public([*declared(STUBS.body), *constants]) == public(vars(_core))


@pytest.mark.parametrize("name", sorted(set(declared(STUBS.body)) & set(sw.__all__)))
def test_members_and_parameters_of_a_public_name_match(name):
    node, built = declared(STUBS.body)[name], getattr(_core, name)
    functions = [(node, built)]
    if isinstance(node, ast.ClassDef):
        assert public(members(node)) == public(vars(built))
        functions = [
            (member, getattr(built, key))
            for key, member in members(node).items()
            if (key == "__init__" or key in public([key])) and callable(getattr(built, key))
        ]
    for stub, function in functions:
        assert parameters(stub) == built_parameters(function), stub.name


def signature(function):
    if not inspect.isfunction(function):
        names = built_parameters(function)
    else:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        names = parameters(node)
    return f"({', '.join(name for name in names if name != 'self')})"


def public_api():
    constructed = {"Cluster", "CostModel", "Device", "DistAttr", "Graph", "Mesh", "TensorSpec"}
    for name in sorted(public(sw.__all__)):
        value = getattr(sw, name)
        if not inspect.isclass(value):
            yield name + signature(value)
            continue
        yield name + (signature(value.__init__) if name in constructed else "")
        for member in sorted(public([*vars(value), *vars(value).get("__annotations__", ())])):
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(found) if callable(found) else "")


def test_the_public_api_is_the_listed_one():
    assert public(vars(sw)) == public(sw.__all__)
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
