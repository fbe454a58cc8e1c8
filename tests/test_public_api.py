"""Pins the public names and signatures: a program written against a release must keep working.

After adding to the API, run this file as a script to rewrite the record. A line may only ever gain
optional arguments or fields.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import jaxdiff as jd

RECORD = Path(__file__).with_name("public_api.txt")


def signature(fun):
    parameters = inspect.signature(fun).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    yield name + (signature(cls) if not issubclass(cls, Exception) else "")
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = {
        k: v for base in cls.__mro__ if "jaxdiff" in base.__module__ for k, v in vars(base).items()
    }
    for key in sorted({*own, *fields}):
        if not key.startswith("_"):
            yield f"{name}.{key}" + (
                signature(own[key]) if inspect.isfunction(own.get(key)) else ""
            )


def describe(module):
    for key in module.__all__:
        name, value = f"{module.__name__}.{key}", getattr(module, key)
        if inspect.ismodule(value):
            yield from describe(value)
        elif inspect.isclass(value):
            yield from members(name, value)
        else:
            yield name + signature(value)


def test_the_api_is_the_recorded_one():
    assert list(describe(jd)) == RECORD.read_text(encoding="utf-8").splitlines()


def test_the_reference_lists_every_export():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: jaxdiff\.(\w+)", page, re.MULTILINE)) == jd.__all__


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in describe(jd)), encoding="utf-8")
