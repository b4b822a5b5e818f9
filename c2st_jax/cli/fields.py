"""The values of --set and --sweep."""

import ast

_CONSTANTS = {"true": True, "false": False, "none": None}


def set_fields(texts: list[str], *, bare_tuples: bool) -> dict[str, object]:
    """Where there is also --sweep, values with commas and no brackets are more likely a slip than a tuple."""
    fields = {}
    for key, values in assignments("--set", texts).items():
        if len(values) != 1 and not bare_tuples:
            raise ValueError(f"--set takes one value for {key}. Use --sweep for several, and brackets for a tuple.")
        fields[key] = values[0] if len(values) == 1 else tuple(values)
    return fields


def assignments(flag: str, texts: list[str]) -> dict[str, list[object]]:
    found = {}
    for text in texts:
        key, _, values = text.partition("=")
        if not values.strip():
            example = "permutations=9999" if flag == "--set" else "shift=0,0.5,1"
            raise ValueError(f"{flag} takes a field, = and a value, such as {example}; got {text!r}.")
        found[key.strip()] = _values(values)
    return found


def as_field_value(value: object) -> object:
    """TOML has no None and no tuple."""
    if isinstance(value, list):
        return tuple(map(as_field_value, value))
    return None if isinstance(value, str) and value.lower() == "none" else value


def _values(text: str) -> list[object]:
    """Values separated by commas. One in brackets is a tuple, and a bare word is text."""
    values, depth, start = [], 0, 0
    for end, character in enumerate(f"{text},"):
        depth += (character in "([") - (character in ")]")
        if character == "," and (depth == 0 or end == len(text)):
            values.append(text[start:end].strip())
            start = end + 1
    return [_literal(value) for value in values if value]


def _literal(text: str) -> object:
    try:
        return as_field_value(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return _CONSTANTS.get(text.lower(), text)
