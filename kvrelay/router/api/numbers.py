"""Lets 2.0 stand where an integer is wanted, as many languages write every number so."""

from functools import cache

from msgspec import inspect

_MAX_INNER_ITEMS = 128  # no list of integers in another list may be longer

_type_info = cache(inspect.type_info)


def with_whole_numbers(value: object, kind: type, most: int) -> object:
    """Goes by the type, so that what is passed on as it came, such as a schema or a call's arguments, stays so.

    A list of over `most` items is left as it is, as no list of integers may be longer.
    """
    return _whole(value, _type_info(kind), most)


def _whole(value: object, kind: inspect.Type, most: int) -> object:
    match kind, value:
        case inspect.IntType(), float(number) if number.is_integer():
            return int(number)
        case inspect.Metadata(type=inner), _:
            return _whole(value, inner, most)
        case inspect.UnionType(types=members), _:
            for member in members:
                value = _whole(value, member, most)
        case inspect.ListType(item_type=item), list(items) if len(items) <= most:
            return [_whole(each, item, _MAX_INNER_ITEMS) for each in items]
        case inspect.StructType(fields=fields), dict(given):
            kinds = {field.encode_name: field.type for field in fields if field.encode_name in given}
            return given | {name: _whole(given[name], each, most) for name, each in kinds.items()}
    return value
