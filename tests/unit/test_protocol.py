"""What is stored and sent: that it is all listed, survives JSON, and is refused clearly when it is not understood."""

import dataclasses
import json
import subprocess
import types
import typing
from collections.abc import Hashable

import pytest
from harness import ROOT, oldest_python
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.agent.bundle import BUNDLED, bundle
from outlast.base.structs import struct
from outlast.protocol import body, facts, messages, requests
from outlast.protocol.codec import Decoder, ProtocolError, Record
from outlast.protocol.plan import Plan, Site, Stage
from outlast.protocol.resources import Resources

UNIONS = [body.Body, facts.Fact, messages.ToAgent, messages.FromAgent, requests.Request]
KINDS = [(union, kind) for union in UNIONS for kind in typing.get_args(union)]
SOURCES = sorted((ROOT / "src/outlast").rglob("*.py"))
TEXT = st.text(max_size=5)
BODIES = st.sampled_from([body.Script(), body.Map("f:g", 1, 0), body.Calls(["python"], reuse=True)])
STAGES = st.builds(
    Stage, TEXT, run=TEXT, body=BODIES, retries=st.integers(0, 9), resources=st.integers(1, 9).map(Resources)
)
SAMPLES = {
    str: TEXT,
    typing.Any: TEXT,
    float: st.floats(allow_nan=False, allow_infinity=False),
    Stage: STAGES,
    Plan: st.builds(Plan, TEXT, st.lists(STAGES, max_size=2), st.builds(Site, TEXT, st.just("local")), TEXT),
}


def values_of(kind):
    """Any value of a field's type. Hypothesis alone would leave fields with defaults as they are."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in SAMPLES:
        return SAMPLES[kind]
    if origin is list:
        return st.lists(values_of(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(TEXT, values_of(arguments[1]), max_size=2)
    if origin in (typing.Union, types.UnionType):
        return st.one_of(*map(values_of, arguments))
    if typing.is_typeddict(kind):  # JSON already, which the codec passes through
        return st.dictionaries(TEXT, TEXT, max_size=2)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        names = kind._fields if hasattr(kind, "_fields") else [field.name for field in dataclasses.fields(kind)]
        hints = typing.get_type_hints(kind)
        return st.builds(kind, **{name: values_of(hints[name]) for name in names})
    return st.from_type(kind)


@pytest.mark.parametrize(("union", "kind"), KINDS, ids=[kind.__name__ for _, kind in KINDS])
@settings(max_examples=8)
@given(data=st.data())
def test_a_record_survives_json_and_keys_that_it_does_not_know(union, kind, data):
    record = data.draw(values_of(kind))
    stored = json.loads(json.dumps(record.to_json()))
    assert Decoder(union)(stored | {"from_a_later_release": 1}) == record


def test_a_stored_plan_opens_with_keys_that_are_no_longer_known():
    plan = Plan("r", [Stage("t", resources=Resources(2))], Site(nodes=3))
    stored = json.loads(json.dumps(plan.to_json()))
    (stage,) = stored["stages"]
    for part in (stored, stored["site"], stage, stage["resources"], stage["body"]):
        part["removed_since"] = 1
    assert Plan.from_json(stored) == plan


@pytest.mark.parametrize("frozen", [False, True])
def test_a_struct_compares_hashes_and_prints_as_a_dataclass_does(frozen):
    def behaviour(decorator):
        kind = decorator(frozen=frozen)(type("Point", (), {"__annotations__": {"x": int, "y": int}, "y": 0}))
        is_hashable = isinstance(kind(1), Hashable)
        distinct = is_hashable and len({kind(1), kind(1, 0), kind(2)})
        return (
            repr(kind(1)),
            kind(1) == kind(1, 0),
            kind(1) == kind(2),
            kind(1) == (1, 0),
            distinct,
            kind.__match_args__,
        )

    assert behaviour(struct) == behaviour(dataclasses.dataclass)


def test_a_struct_is_made_as_a_dataclass_is_whichever_of_its_kin_is_made_first():
    @struct
    class Parent:
        x: int
        seen: list = dataclasses.field(default_factory=list)

    @struct
    class Child(Parent):
        y: int = 2

    with pytest.raises(TypeError, match=r"Child.__init__.. missing 1 required positional argument: 'x'"):
        Child()
    assert vars(Child(1)) == {"x": 1, "seen": [], "y": 2} and vars(Parent(x=1)) == {"x": 1, "seen": []}
    assert Parent(1).seen is not Parent(1).seen
    assert dataclasses.replace(Child(1), y=3) == Child(1, [], 3)


@pytest.mark.parametrize("module", [body, facts, messages, requests])
def test_every_tagged_record_is_in_a_union_under_a_tag_of_its_own(module):
    tagged = {
        each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Record) and each.TAG
    }
    assert tagged <= {kind for _, kind in KINDS}
    assert all(len(Decoder(union).by_tag) == len(typing.get_args(union)) for union in UNIONS)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"t": "dance"}, 'no record of the kind "dance"'),
        ({"t": "stopping", "task": 1}, '"how" is missing'),
        ({"t": "stopping", "task": 1, "how": "gently"}, "'gently' is not a valid StopKind"),
    ],
)
def test_what_cannot_be_read_is_named(data, words):
    with pytest.raises(ProtocolError, match=words):
        facts.decode_fact(data)


# The source


def test_what_is_sent_to_hosts_imports_with_only_the_standard_library(tmp_path):
    (archive := tmp_path / "outlast.zip").write_bytes(bundle())
    modules = [path.relative_to(ROOT / "src").with_suffix("").parts for path in SOURCES]
    names = [".".join(parts) for parts in modules if parts[1] in BUNDLED]
    names = [name for name in names if not name.startswith("outlast.worker.chat")]  # which needs its extra
    assert "outlast.agent.schedulers.slurm.srun" in names
    program = f"import sys; sys.path.insert(0, {str(archive)!r}); import {', '.join(names)}"
    subprocess.run([oldest_python(), "-I", "-S", "-B", "-c", program], check=True)
