"""Models and priors as JSON, with their arrays stored separately. Decoding builds only the package's value types."""

import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from mmlppl.arrays import Array
from mmlppl.errors import ModelError, format_list
from mmlppl.formulas.expression import Functions
from mmlppl.inference.persistence.names import get_saved_fields, get_saved_name, list_saved_types


def encode(value: Any) -> tuple[str, list[Array]]:
    arrays: list[Array] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            index = next((index for index, array in enumerate(arrays) if array is value), len(arrays))
            arrays.extend([value] * (index == len(arrays)))
            return {"array": index}
        if isinstance(value, dict):
            return {"dict": {key: encode_value(entry) for key, entry in value.items()}}
        if is_dataclass(value):
            cls = type(value)
            fields = {saved: encode_value(getattr(value, name)) for saved, name in get_saved_fields(cls).items()}
            ownership = {} if cls.__module__.startswith("mmlppl.") else {"yours": True}
            return {"type": get_saved_name(cls), "fields": fields, **ownership}
        if isinstance(value, list | tuple):
            entries = list(map(encode_value, value))
            return entries if isinstance(value, list) else {"tuple": entries}
        return {"function": None} if callable(value) else value

    return json.dumps(encode_value(value)), arrays


def decode(text: str, arrays: list[Array], functions: Functions) -> Any:
    types = list_saved_types()

    def decode_value(value: Any) -> Any:
        match value:
            case list():
                return list(map(decode_value, value))
            case {"array": index}:
                return arrays[index]
            case {"dict": entries}:
                return {key: decode_value(entry) for key, entry in entries.items()}
            case {"tuple": entries}:
                return tuple(map(decode_value, entries))
            case {"type": name, "fields": entries}:
                if name not in types and value.get("yours"):
                    raise ModelError(f"The model uses your class {name}, and files hold no code. Define it, then load.")
                field_names = get_saved_fields(types[name])
                fields = {field_names[key]: decode_value(entry) for key, entry in entries.items()}
                if missing := set(fields.get("functions") or ()) - set(functions):
                    raise ModelError(
                        f"The model uses your function {format_list(sorted(missing))}, and files hold no code. "
                        "Pass it again: load(path, functions={...})."
                    )
                return types[name](**fields | ({"functions": functions} if fields.get("functions") else {}))
        return value

    return decode_value(json.loads(text))
