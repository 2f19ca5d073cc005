import dataclasses
import enum
import types
import typing
from collections.abc import Mapping, Sequence

import pytest

from slacktide import JobSpec, Sheet, StageSpec
from slacktide._rpc.specs import job_from_wire, job_to_wire, stage_from_wire, stage_to_wire
from slacktide.api.v1 import spec_pb2
from slacktide.errors import InvalidInput

STAGE = StageSpec(command=("true",))
JOB = JobSpec(stages=(STAGE,))
SAMPLES = {
    str: ["a"],
    int: [7],
    float: [0.5],
    bool: [True, False],
    Sheet: [Sheet(columns=("A", "B"), rows=(("1", ""),))],
    StageSpec: [STAGE],
    types.NoneType: [None],
}


def samples(kind):
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return [value for each in inner for value in samples(each)]
    if origin is Sequence:
        return [(), tuple(samples(inner[0]))]
    if origin is Mapping:
        return [{}, {"key": samples(inner[1])[0]}]
    return list(kind) if issubclass(kind, enum.Enum) else SAMPLES[kind]


def variants(spec):
    for field in dataclasses.fields(spec):
        # A zero is lost unless the field is `optional`, which it must be if zero is no default.
        is_number = field.type in (int, int | None, float, float | None) and field.name != "bundle"
        for value in samples(field.type) + [0] * is_number if field.name != "files" else ():
            yield dataclasses.replace(spec, **{field.name: value})


def test_a_spec_and_its_message_have_the_same_fields():
    for spec, message in ((JobSpec, spec_pb2.JobSpec), (StageSpec, spec_pb2.StageSpec)):
        # Files are uploaded first, and travel as `bundle`.
        names = {field.name for field in dataclasses.fields(spec)} - {"files"}
        assert names == set(message.DESCRIPTOR.fields_by_name)


def test_every_value_of_every_field_crosses_the_wire_unchanged():
    for job in (*variants(JOB), *(JobSpec(stages=(stage,)) for stage in variants(STAGE))):
        sent = job_to_wire(job).SerializeToString()
        assert job_from_wire(spec_pb2.JobSpec.FromString(sent)) == job


def test_defaults_take_no_room_on_the_wire():
    assert stage_to_wire(STAGE) == spec_pb2.StageSpec(command=["true"])


def test_a_choice_of_a_later_release_is_refused():
    with pytest.raises(InvalidInput, match="knows no on_shrink value 9"):
        stage_from_wire(spec_pb2.StageSpec(on_shrink=9))
