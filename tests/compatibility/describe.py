"""Turns protos, commands, Python objects and tables of keys into facts for the record."""

import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Mapping

import click
import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from tests.compatibility.record import need


def proto_file(file):
    for service in file.services_by_name.values():
        for method in service.methods:
            yield (
                f"rpc {method.full_name}",
                f"takes {'a stream of ' * method.client_streaming}{method.input_type.name}",
                f"returns {'a stream of ' * method.server_streaming}{method.output_type.name}",
            )
    yield from _proto_scope(file, file.message_types_by_name.values())


def _proto_scope(scope, messages):
    for kind in scope.enum_types_by_name.values():
        for value in kind.values:
            yield f"enum {kind.full_name} {value.name}", f"number {value.number}"
    for message in messages:
        yield (f"message {message.full_name}",)
        for field in message.fields:
            subject = f"message {message.full_name} {field.name}"
            yield subject, f"number {field.number}", _proto_form(field)
        nested = [each for each in message.nested_types if not each.GetOptions().map_entry]
        yield from _proto_scope(message, nested)


def _proto_form(field):
    inner = field.message_type or field.enum_type
    if field.message_type and inner.GetOptions().map_entry:
        return f"map<{', '.join(map(_proto_form, inner.fields))}>"
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = inner.name if inner else scalar
    if oneof := field.containing_oneof:
        return f"optional {name}" if oneof.name.startswith("_") else f"{name} in {oneof.name}"
    return f"repeated {name}" if field.is_repeated else name


def subcommands(command, parent=None):
    """The context of a command and of each one below it, in the order of `--help`."""
    context = click.Context(command, parent, command.name)
    yield context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if not (child := command.get_command(context, name)).hidden:
                yield from subcommands(child, context)


def commands(root):
    for context in subcommands(root):
        # Not `command_path`, which may hold the parent's arguments.
        path = command_name(context)
        yield (path,)
        given = context.command.params
        for place, argument in enumerate((p for p in given if isinstance(p, click.Argument)), 1):
            yield f"{path} <{place}>", *_parameter(argument)
        for option in (p for p in given if isinstance(p, click.Option) and not p.hidden):
            for spelling in (*option.opts, *option.secondary_opts):
                yield f"{path} {spelling}", *_parameter(option)


def command_name(context):
    above = f"{command_name(context.parent)} " if context.parent else ""
    return above + context.command.name


def _parameter(parameter):
    kind = "path" if isinstance(parameter.type, click.Path) else parameter.type.name.split()[0]
    yield "switch" if getattr(parameter, "is_flag", False) else f"takes {kind}"
    yield need(parameter.required)
    yield (parameter.multiple or parameter.nargs == -1) and "repeatable"
    yield from (f"={choice}" for choice in getattr(parameter.type, "choices", ()))
    if parameter.default and isinstance(parameter.default, str | int):
        yield f"default {parameter.default}"


def spelled(annotation):
    """The same on every Python, and wherever a class is defined."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(spelled, parts))
    if origin:
        return f"{origin.__name__}[{', '.join(map(spelled, parts))}]"
    names = {None: "None", type(None): "None", ...: "..."}
    return names.get(annotation) or getattr(annotation, "__name__", str(annotation))


def python_class(name, cls, *, built_by_users):
    bases = (base.__name__ for base in cls.__mro__[1:-1] if not base.__name__.startswith("_"))
    if issubclass(cls, enum.Enum):
        yield name, f"is {cls.__base__.__name__}"
        yield from ((f"{name}.{member.name}", f"={member.value}") for member in cls)
    else:
        yield name, *(f"is {base}" for base in bases)
        yield from _attributes(name, cls)
        if built_by_users:
            yield from _signature(f"{name}()", cls.__init__)
    for key, member in vars(cls).items():
        if key.startswith("_") and key not in ("__enter__", "__exit__"):
            continue
        if isinstance(member, property):
            yield f"{name}.{key}", spelled(member.fget.__annotations__["return"])
        elif inspect.isfunction(member):
            yield from _signature(f"{name}.{key}()", member)


def _attributes(name, cls):
    if dataclasses.is_dataclass(cls):
        yield from ((f"{name}.{f.name}", spelled(f.type)) for f in dataclasses.fields(cls))
    elif "__init__" in vars(cls):
        source = inspect.getsource(cls.__init__)
        yield from ((f"{name}.{key}",) for key in re.findall(r"self\.([a-z]\w*) = ", source))


def _signature(name, method):
    signature = inspect.signature(method)
    answer = spelled(signature.return_annotation)
    # A call that returned nothing may come to return something.
    yield name, answer not in ("None", "_empty") and f"returns {answer}"
    if "__" in name:
        return
    for place, each in enumerate(list(signature.parameters.values())[1:], 1):
        if typing.get_origin(each.annotation) is typing.Unpack:
            [options] = typing.get_args(each.annotation)
            for key in options.__annotations__:
                yield f"{name} {key}", "keyword", need(key in options.__required_keys__)
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield (f"{name} {'*' if each.kind is each.VAR_POSITIONAL else '**'}",)
        else:
            yield (
                f"{name} {each.name}",
                need(each.default is each.empty),
                each.kind is not each.KEYWORD_ONLY and f"position {place}",
                each.kind is not each.POSITIONAL_ONLY and "keyword",
                isinstance(each.default, str | int | float) and f"default {each.default!r}",
            )


def document(path, shape):
    """The keys of JSON made from `shape`: an annotation, or a dict of them."""
    origin, parts = typing.get_origin(shape), typing.get_args(shape)
    if dataclasses.is_dataclass(shape):
        shape = {field.name: field.type for field in dataclasses.fields(shape)}
    if isinstance(shape, dict):
        for key, inner in shape.items():
            yield from document(f"{path}.{key}", inner)
    elif origin in (list, tuple):
        yield from document(f"{path}[]", parts[0])
    elif isinstance(shape, enum.EnumType):
        yield path, "str", *(f"={member.value}" for member in shape)
    else:
        yield path, f"object of {spelled(parts[1])}" if origin is Mapping else spelled(shape)


def printed_keys(path, value):
    """The keys of JSON that a command printed, spelled as `document` spells them."""
    if isinstance(value, dict) and value:
        return {key for name in value for key in printed_keys(f"{path}.{name}", value[name])}
    if isinstance(value, list):
        return {key for item in value or [None] for key in printed_keys(f"{path}[]", item)}
    return {path}


def table(heading, struct):
    yield (f"[{heading}]",)
    for field in msgspec.structs.fields(struct):
        subject = f"[{heading}] {field.encode_name}"
        yield subject, need(field.required)
        kind = msgspec.inspect.type_info(field.type)
        for option in getattr(kind, "types", [kind]):
            if isinstance(option, msgspec.inspect.StructType):
                yield from table(f"{heading}.{field.encode_name}".lstrip("."), option.cls)
            else:
                yield subject, *_accepted(option)


def _accepted(kind):
    match kind:
        case msgspec.inspect.NoneType() | msgspec.inspect.AnyType():
            return []
        case msgspec.inspect.LiteralType(values=values) | msgspec.inspect.EnumType(cls=values):
            return [f"={value}" for value in values]
        case msgspec.inspect.CustomType(cls=cls):
            return [f"takes {cls.__name__.lower()}"]
        case msgspec.inspect.VarTupleType():
            return ["takes list"]
    return [f"takes {type(kind).__name__.removesuffix('Type').lower()}"]
