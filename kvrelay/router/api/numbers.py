"""Lets 2.0 stand where an integer is wanted, as many languages write every number so."""

from functools import cache

from msgspec import inspect

_MAX_INNER_ITEMS = 128  # No list of integers inside another list may be longer.

_type_info = cache(inspect.type_info)


def with_whole_numbers(value: object, kind: type, max_items: int) -> object:
    """Turns 2.0 into 2 where `kind` wants an integer, as many languages write every number as a float.

    The type guides the conversion, so values that are passed on as they came (a schema, a tool call's arguments) do not
    change. A list of over `max_items` is skipped, as no list of integers may be longer.
    """
    return _floats_to_ints(value, _type_info(kind), max_items)


def _floats_to_ints(value: object, kind: inspect.Type, max_items: int) -> object:
    match kind, value:
        case inspect.IntType(), float(number) if number.is_integer():
            return int(number)
        case inspect.Metadata(type=inner), _:
            return _floats_to_ints(value, inner, max_items)
        case inspect.UnionType(types=members), _:
            for member in members:
                value = _floats_to_ints(value, member, max_items)
        case inspect.ListType(item_type=item), list(items) if len(items) <= max_items:
            return [_floats_to_ints(each, item, _MAX_INNER_ITEMS) for each in items]
        case inspect.StructType(fields=fields), dict(given):
            kinds = {field.encode_name: field.type for field in fields if field.encode_name in given}
            return given | {name: _floats_to_ints(given[name], each, max_items) for name, each in kinds.items()}
    return value
