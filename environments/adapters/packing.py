"""Python and NumPy values as bytes, which keep their types and load without running any code."""

import io
import pickle
from hashlib import sha256
from typing import Any

import numpy as np

# All that unpickling may call. These only build data.
ALLOWED = {
    "builtins": "bool bytearray complex dict float frozenset int list range set str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
}


class Packer(pickle.Pickler):
    """Sets other libraries' tensors aside, for the checkpoint to store in its own way."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
            self.tensors.append(value)
            return len(self.tensors) - 1
        return None


class Unpacker(pickle.Unpickler):
    def __init__(self, packed: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(packed["bytes"]))
        self.tensors = packed["tensors"]

    def persistent_load(self, index: int) -> Any:
        return self.tensors[index]

    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"{module}.{name} is no plain value, collection or array")
        return super().find_class(module, name)


def pack(value: Any) -> dict[str, Any]:
    file = io.BytesIO()
    packer = Packer(file)
    packer.dump(value)
    return {"bytes": file.getvalue(), "tensors": packer.tensors}


def unpack(packed: dict[str, Any]) -> Any:
    return Unpacker(packed).load()


def digest(value: Any) -> str:
    """Tells whether a value has changed, and not what it is."""
    text = repr(value).encode() if isinstance(value, str | int | float) else pack(value)["bytes"]
    return sha256(text).hexdigest()[:16]
