"""The tensors that an ONNX file holds, or keeps in files beside it. Values are read only when they are asked for."""

import os
from math import prod
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto

from neuronscope.traces.errors import DamageError, FileError, describe

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
}
FOUR_BIT_TYPES: dict[int, torch.dtype] = {TensorProto.INT4: torch.int8, TensorProto.UINT4: torch.uint8}
"""PyTorch computes with none of these. They are widened on loading, which is right only for dequantizing them."""
MAX_ELEMENTS = 2**40


def type_name(element_type: object) -> str:
    names = {number: name for name, number in TensorProto.DataType.items()}
    return names.get(element_type, "unknown").lower() if isinstance(element_type, int) else "unknown"


def from_numpy(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Copy an array to a tensor. NumPy's own types lack BF16 and FP8, so the bits cross as integers."""
    return torch.from_numpy(np.array(array, order="C").view(f"i{dtype.itemsize}")).view(dtype)


class Stored:
    """One tensor of a model's file."""

    def __init__(self, proto: TensorProto, name: str, model_path: Path) -> None:
        self.name = name
        self.shape: tuple[int, ...] = tuple(proto.dims)
        self.elements = prod(self.shape)
        self.element_type: int = proto.data_type
        self._proto = proto
        self._model_path = model_path
        if min(self.shape, default=0) < 0 or prod(max(length, 1) for length in self.shape) > MAX_ELEMENTS:
            raise DamageError(f"the tensor '{name}' has the shape {list(self.shape)}")
        self.data_path: Path | None = None
        """The values are in this file, unless the model's own file has them."""
        self._offset_bytes = 0
        if proto.data_location == TensorProto.EXTERNAL:
            self._locate_data()

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_TYPES.get(self.element_type) or FOUR_BIT_TYPES[self.element_type]

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    @property
    def bits(self) -> int:
        return 4 if self.element_type in FOUR_BIT_TYPES else 8 * self.dtype.itemsize

    @property
    def has_values(self) -> bool:
        return self.data_path is None or self.data_path.is_file()

    def split_bytes(self) -> None:
        """Read each byte as two values of four bits. ONNX packs its own type of that size in the same way."""
        if self.element_type == TensorProto.UINT8 and self.shape:
            self.element_type = self._proto.data_type = TensorProto.UINT4
            self._proto.dims[-1] *= 2
            self.shape = tuple(self._proto.dims)
            self.elements *= 2

    def _locate_data(self) -> None:
        entries = {entry.key: entry.value for entry in self._proto.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        if not isinstance(location, str) or not location or not location.isprintable() or len(location) > 255:
            raise DamageError(f"the external data of '{self.name}' names no file")
        if not isinstance(offset, str) or not offset.isdecimal() or len(offset) > 18:
            raise DamageError(f"the external data of '{self.name}' starts at {offset!r}")
        folder = self._model_path.parent
        path = folder / location.replace("\\", "/")
        # The Hub's cache links a model and its data to files in one other folder.
        allowed = (folder.resolve(), self._model_path.resolve().parent)
        if not any(Path(os.path.realpath(path)).is_relative_to(root) for root in allowed):
            raise FileError(
                f"{self._model_path} keeps the tensor '{self.name}' in {location}, which is outside the model's "
                "folder, so it is not read. Save the model again with its data beside it."
            )
        self.data_path = path
        self._offset_bytes = int(offset)

    def check_complete(self) -> None:
        """Raise if the file of external data ends before this tensor does."""
        if self.data_path is not None and self.data_path.stat().st_size < self._offset_bytes + self._size_bytes:
            raise FileError(
                f"{self.data_path} ends before the tensor '{self.name}' of {self._model_path.name} does. "
                "Download or export it again."
            )

    @property
    def _size_bytes(self) -> int:
        return -(-self.elements * self.bits // 8)

    def load(self) -> torch.Tensor:
        proto = self._proto
        try:
            if self.data_path is not None:
                self.check_complete()
                with self.data_path.open("rb") as file:
                    file.seek(self._offset_bytes)
                    data = file.read(self._size_bytes)
                if self.element_type not in FOUR_BIT_TYPES:  # One tensor may be past protobuf's limit of 2 GiB.
                    bits = np.frombuffer(data, f"<i{self.dtype.itemsize}").reshape(self.shape)
                    return from_numpy(bits, self.dtype)
                proto = TensorProto(data_type=self.element_type, dims=self.shape, raw_data=data)
            array = onnx.numpy_helper.to_array(proto)
        except (OSError, ValueError, TypeError) as error:
            raise FileError(
                f"Cannot read the tensor '{self.name}' of {self._model_path} ({describe(error)}). "
                "Download or export the model again, with any files of data beside it."
            ) from error
        return from_numpy(array.astype(np.int8) if self.element_type in FOUR_BIT_TYPES else array, self.dtype)
