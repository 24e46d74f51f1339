"""Read the pickles of a checkpoint as data: nothing that they name is imported or called.

The standard unpickler cannot be made this strict: whatever `find_class` allows, ten bytes make it
allocate gigabytes, and a nested tuple as a key overflows its stack.
"""

import struct
from typing import Any

import torch

_RECORDS = {
    f"{module}.{name}"
    for module, names in {
        "collections": "OrderedDict",
        "pathlib": "PosixPath WindowsPath _local.PosixPath _local.WindowsPath",
        "torch": "Size serialization._get_layout",
        "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3",
        "torch.distributed.checkpoint.filesystem": "_StorageInfo",
        "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata "
        "Metadata MetadataIndex StorageMeta TensorProperties TensorStorageMetadata "
        "_MEM_FORMAT_ENCODING",
    }.items()
    for name in names.split()
}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Each of these storage classes has its dtype's name: `torch.HalfStorage` holds `torch.half`.
_STORAGE_DTYPES = {
    f"torch.{name}Storage": getattr(torch, name.lower())
    for name in ("BFloat16", "Bool", "Double", "Float", "Half", "Int", "Long", "Short")
} | {
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.storage.UntypedStorage": torch.uint8,
}
_ALLOWED: dict[str, object] = {**{name: name for name in _RECORDS}, **_DTYPES, **_STORAGE_DTYPES}

_UINT32 = struct.Struct("<I").unpack_from
# By opcode; `pickletools` documents each.
_NUMBERS = {0x4A: struct.Struct("<i"), 0x4D: struct.Struct("<H"), 0x47: struct.Struct(">d")}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}


class Record:
    """A placeholder for an object: its constructor arguments, or its attributes."""

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments


def unpickle(content: bytes) -> Any:
    """Plain containers, dtypes and a `Record` for each object. Raises ValueError otherwise."""
    try:
        return _interpret(content)
    except (AttributeError, LookupError, TypeError, struct.error):
        raise ValueError("it is not a complete pickle") from None


def _interpret(data: bytes) -> Any:
    # One flat loop, commonest opcodes first: a large save has many millions of them.
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    cursor = 0
    while True:
        opcode = data[cursor]
        cursor += 1
        if opcode == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif opcode == 0x68:  # BINGET
            stack.append(memo[data[cursor]])
            cursor += 1
        elif opcode == 0x6A:  # LONG_BINGET
            stack.append(memo[_UINT32(data, cursor)[0]])
            cursor += 4
        elif 0x85 <= opcode <= 0x87:  # TUPLE1 to TUPLE3
            stack[0x84 - opcode :] = (tuple(stack[0x84 - opcode :]),)
        elif opcode == 0x81 or opcode == 0x52:  # NEWOBJ, REDUCE
            arguments = stack.pop()
            if stack[-1] == "torch.Size":
                stack[-1] = arguments[0]
            else:
                stack[-1] = {} if stack[-1] == "collections.OrderedDict" else Record(arguments)
        elif opcode == 0x29:  # EMPTY_TUPLE
            stack.append(())
        elif opcode == 0x62:  # BUILD
            state = stack.pop()
            if type(state) is dict and type(stack[-1]) is Record:
                stack[-1].__dict__ = state
        elif opcode == 0x28:  # MARK
            marked.append(stack)
            stack = []
        elif opcode == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif opcode == 0x4B:  # BININT1
            stack.append(data[cursor])
            cursor += 1
        elif opcode == 0x75:  # SETITEMS
            items, stack = stack, marked.pop()
            _set_items(stack[-1], items)
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == 0x8C:  # SHORT_BINUNICODE
            start, cursor = cursor + 1, cursor + 1 + data[cursor]
            stack.append(data[start:cursor].decode(errors="surrogatepass"))
        elif opcode in _NUMBERS:
            stack += _NUMBERS[opcode].unpack_from(data, cursor)
            cursor += _NUMBERS[opcode].size
        elif opcode == 0x74:  # TUPLE
            items, stack = stack, marked.pop()
            stack.append(tuple(items))
        elif opcode == 0x5D:  # EMPTY_LIST
            stack.append([])
        elif opcode == 0x61:  # APPEND
            item = stack.pop()
            list.append(stack[-1], item)
        elif opcode == 0x65:  # APPENDS
            items, stack = stack, marked.pop()
            list.extend(stack[-1], items)
        elif opcode == 0x8A:  # LONG1
            start, cursor = cursor + 1, cursor + 1 + data[cursor]
            stack.append(int.from_bytes(data[start:cursor], "little", signed=True))
        elif opcode == 0x73:  # SETITEM
            _set_items(stack[-3], stack[-2:])
            del stack[-2:]
        elif opcode == 0x71:  # BINPUT
            memo[data[cursor]] = stack[-1]
            cursor += 1
        elif opcode == 0x72:  # LONG_BINPUT
            memo[_UINT32(data, cursor)[0]] = stack[-1]
            cursor += 4
        elif opcode == 0x58:  # BINUNICODE
            start, cursor = cursor + 4, cursor + 4 + _UINT32(data, cursor)[0]
            stack.append(data[start:cursor].decode(errors="surrogatepass"))
        elif opcode == 0x63:  # GLOBAL
            start, cursor = cursor, data.index(b"\n", data.index(b"\n", cursor) + 1) + 1
            stack.append(_resolve_global(data[start : cursor - 1].decode().split("\n")))
        elif opcode == 0x93:  # STACK_GLOBAL
            stack[-2:] = (_resolve_global(stack[-2:]),)
        elif opcode == 0x80:  # PROTO
            cursor += 1
        elif opcode == 0x95:  # FRAME
            cursor += 8
        elif opcode == 0x2E:  # STOP
            return stack.pop()
        elif opcode != 0x51:  # BINPERSID, whose id stands for the storage as it is
            raise ValueError(f"pickle opcode {opcode:#04x} is not on the allow-list")


def _resolve_global(module_and_name: list[str]) -> object:
    if (name := ".".join(module_and_name)) not in _ALLOWED:
        raise ValueError(f"{name[:200]!r} is not on the allow-list")
    return _ALLOWED[name]


def _set_items(target: Any, items: list[Any]) -> None:
    pairs = iter(items)
    for key in pairs:
        if type(key) is not str and type(key) is not Record:
            raise ValueError(f"a {type(key).__name__} is not allowed as a key")
        target[key] = next(pairs, None)
