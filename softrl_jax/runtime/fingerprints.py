"""What a user's function computes with: its code, and the values that it is bound to or reads."""

import annotationlib
import argparse
import dataclasses
import datetime
import enum
import functools
import inspect
import numbers
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from softrl_jax.runtime.digests import digest, digest_of_value

_PYTHON = "Python {}.{}".format(*sys.version_info)  # Bytecode is comparable only within one version.
_OURS = f"{PurePath(__file__).parents[1]}{os.sep}"
_LIBRARIES = (_OURS, *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CREDENTIAL = re.compile(r"(api|access|auth|hf)_?(key|token)|secret_key|password|authorization", re.IGNORECASE)
_SPELT_OUT = (str, bytes, numbers.Number, type(None), PurePath, enum.Enum, range, datetime.date, datetime.timedelta)
_MOST_NAMED = 32  # A larger mapping is data, and gets one digest.
_DEEPEST = 12


def name_of(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations are left unevaluated, as they may name what is imported only for a type checker."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def fingerprint(function: object, name: str) -> dict[str, str]:
    """A digest for each part, under a path that starts with `name`.

    It follows partials, closures, defaults, attributes, and the user's own helpers and globals. A library's objects,
    such as a client or a model, are left out, and so are credentials, which may be renewed.
    """
    return dict(_parts(function, name, {}, 0, own=True))


def _parts(value: Any, path: str, seen: dict[int, Any], depth: int, own: bool = False) -> Iterator[tuple[str, str]]:
    """With `own`, the value is the function itself, and is looked into even if a library made it."""

    def inside(named: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
        for key, item in named.items():
            if not _CREDENTIAL.search(str(key)):
                yield from _parts(item, f"{path}.{key}", seen, depth + 1)

    if isinstance(value, _SPELT_OUT):
        yield path, digest(repr(value).encode())
        return
    if isinstance(value, re.Pattern):
        yield path, digest_of_value([value.pattern, value.flags])
        return
    if id(value) in seen or depth > _DEEPEST:
        return
    # Data is open only while it is being read, to stop at cycles. Code is read once, however often it is named.
    seen[id(value)] = value
    if isinstance(value, functools.partial):
        yield path, digest_of_value([len(value.args), sorted(value.keywords)])
        yield from inside(dict(enumerate(value.args)) | value.keywords)
        yield from _parts(value.func, f"{path}.func", seen, depth + 1, own)
    elif isinstance(value, MethodType):
        yield path, digest(value.__name__.encode())
        yield from _parts(value.__func__, f"{path}.{value.__name__}", seen, depth + 1, own)
        yield from _parts(value.__self__, f"{path}.self", seen, depth + 1, own)
    elif isinstance(value, FunctionType):
        yield path, digest(value.__name__.encode())
        if own or _is_users(value):
            yield f"{path} (code, {_PYTHON})", _digest_of_code(value.__code__)
        yield from inside(_values_read_by(value))
    elif isinstance(value, BuiltinFunctionType):
        yield path, digest(value.__name__.encode())
    elif isinstance(value, property):
        yield from _parts(value.fget, path, seen, depth + 1)
    elif isinstance(value, functools.cached_property):
        yield from _parts(value.func, path, seen, depth + 1)
    elif isinstance(value, classmethod):
        yield from _parts(value.__func__, path, seen, depth + 1)
    elif isinstance(value, type):
        yield path, digest(value.__name__.encode())
        for base in filter(_is_users, reversed(value.__mro__)):
            yield from inside({key: item for key, item in vars(base).items() if _is_setting_or_method(key)})
    elif isinstance(value, Mapping) and len(value) <= _MOST_NAMED:
        yield path, digest_of_value(sorted(map(str, value)))
        yield from inside(value)
    elif isinstance(value, Mapping | Set | list | tuple):
        items = value.items() if isinstance(value, Mapping) else value
        found = [[part for _, part in _parts(item, "", seen, depth + 1)] for item in items]
        yield path, digest_of_value(found if isinstance(value, list | tuple) else sorted(found))
    elif isinstance(value, ModuleType):
        pass
    elif hasattr(type(value), "__array__"):
        if (content := _digest_of_array(value)) is not None:
            yield path, content
    elif callable(value) and "__wrapped__" in dir(value):  # As `functools.cache` makes.
        yield from _parts(value.__wrapped__, path, seen, depth + 1, own)
    elif own or _is_users(type(value)) or _is_record(value):
        yield path, digest(type(value).__name__.encode())
        yield from inside(_attributes(value))
        yield from _parts(type(value), f"{path}.{type(value).__name__}", seen, depth + 1)
    if not callable(value):
        del seen[id(value)]


def _values_read_by(function: FunctionType) -> dict[str, Any]:
    """Its defaults and closure, and if it is the user's own, the globals that it names."""
    code = function.__code__
    outer = {}
    words = {word for part in _nested(code) for word in (*part.co_names, *part.co_consts) if isinstance(word, str)}
    if _is_users(function):
        names = [name for part in _nested(code) for name in part.co_names]
        outer = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            outer[name] = cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    values: dict[str, Any] = {}
    for name, value in outer.items():
        named = {f"{name}.{key}": item for key, item in _settings_in(value).items() if key in words}
        values |= named or {name: value}
    positional = reversed(code.co_varnames[: code.co_argcount])
    values |= dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    return values | (function.__kwdefaults__ or {})


def _settings_in(value: Any) -> Mapping[str, Any]:
    """The contents of something like a script's flags, of which a function reads a few, and not `steps`."""
    if isinstance(value, ModuleType):
        return vars(value) if _is_users(value) else {}
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not any(map(inspect.isfunction, _public(vars(type(value))))):
        return _attributes(value)
    return value if isinstance(value, dict) and "steps" in value else {}


def _public(members: Mapping[str, Any]) -> list[Any]:
    return [member for name, member in members.items() if _is_setting_or_method(name)]


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(part for inner in code.co_consts if isinstance(inner, CodeType) for part in _nested(inner))]


def _digest_of_code(code: CodeType) -> str:
    """Comments, layout and line numbers do not count."""

    def spelt(constant: Any) -> Any:
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    parts = [
        [part.co_code.hex(), part.co_names, [spelt(x) for x in part.co_consts if not isinstance(x, CodeType)]]
        for part in _nested(code)
    ]
    return digest_of_value(parts)


def _digest_of_array(value: Any) -> str | None:
    import numpy as np

    try:
        array = np.asarray(value)
    except TypeError, ValueError, RuntimeError:  # A tensor on an accelerator, or one that has a gradient.
        return None
    if array.dtype.hasobject:
        return digest_of_value(array.tolist())
    return digest(repr((array.shape, array.dtype)).encode(), array.tobytes())


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for name, slot in vars(type(value)).items() if inspect.ismemberdescriptor(slot)]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _is_setting_or_method(name: str) -> bool:
    return name == "__call__" or not name.startswith(("__", "_abc_"))


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace)


def _is_users(value: FunctionType | type | ModuleType) -> bool:
    """Whether it was written outside Python's own library and the installed packages."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and not str(file).startswith(_LIBRARIES)
