"""A model's weights file, and the C that checks it.

The kernels read the file as it is, so a program can map it. It starts with 64 bytes:

    "TWWEIGHT"   version   the file's bytes   checksum   SHA-256 of the rest

The three numbers have 64 bits and are little-endian. Each array follows at a multiple of 256 bytes.
The header of the export has the offsets and a copy of those 64 bytes, so no other file matches it.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.export.c_code import function
from tilewright.export.interface import size_function

VERSION = 1

_MAGIC, _START = b"TWWEIGHT", struct.Struct("<8s3Q32s")
_ALIGNMENT_BYTES, _WORD_BYTES = 256, 8
_CHUNK_BYTES = 2**22
_STATUSES = """\
#ifndef TILEWRIGHT_MODELS_1
#define TILEWRIGHT_MODELS_1
enum {
  TILEWRIGHT_BAD_WEIGHTS = 5, /* not the file that was written with this header */
  TILEWRIGHT_BAD_INDEX = 6,   /* an index in the data was out of range */
  TILEWRIGHT_TOO_SMALL = 7    /* a size that depends on the data exceeds its capacity */
};
#endif"""


class WeightsFile:
    """Of arrays in the host's memory, each an address and its bytes, which are to outlive it."""

    def __init__(self, arrays: Sequence[tuple[int, int]]) -> None:
        self.offsets: dict[tuple[int, int], int] = {}
        self.size_bytes = _ALIGNMENT_BYTES
        for address, size_bytes in dict.fromkeys(arrays):
            self.offsets[address, size_bytes] = self.size_bytes
            self.size_bytes += size_bytes + -size_bytes % _ALIGNMENT_BYTES
        digest, self._checksum, count = hashlib.sha256(), 0, _START.size // _WORD_BYTES
        for chunk in self._rest():
            digest.update(chunk)
            words = np.frombuffer(chunk, "<u8")
            factors = 2 * np.arange(count, count := count + len(words), dtype=np.uint64) + 1
            self._checksum = (self._checksum + int(words @ factors)) % 2**64
        self._start = _START.pack(_MAGIC, VERSION, self.size_bytes, self._checksum, digest.digest())

    def _rest(self) -> Iterator[bytes]:
        """In pieces of whole words."""
        yield bytes(_ALIGNMENT_BYTES - _START.size)
        for address, size_bytes in self.offsets:
            for start in range(0, size_bytes, _CHUNK_BYTES):
                chunk = ctypes.string_at(address + start, min(_CHUNK_BYTES, size_bytes - start))
                yield chunk + bytes(-len(chunk) % _ALIGNMENT_BYTES)

    def __iter__(self) -> Iterator[bytes]:
        yield self._start
        yield from self._rest()

    def quick_check(self) -> list[str]:
        """C that reads only the start of the file at `weights`, of `weights_bytes`."""
        start = "".join(f"\\x{byte:02x}" for byte in self._start)
        return [
            f"if (weights_bytes != {self.size_bytes}ULL || memcmp(weights,",
            f'    "{start}", {_START.size}))',
            "  return TILEWRIGHT_BAD_WEIGHTS;",
        ]

    def definitions(self, name: str, is_gpu: bool) -> Iterator[str]:
        """For the header of the export whose C names start with `name`."""
        given = "const void *weights, size_t weights_bytes"
        yield _STATUSES
        yield size_function(f"{name}_weights_bytes", [], f"{self.size_bytes}ULL")
        check = [
            "if (!weights) return TILEWRIGHT_BAD_POINTER;",
            *self.quick_check(),
            "uint64_t sum = 0, word;",
            f"for (size_t n = {_START.size // _WORD_BYTES}; n < weights_bytes / 8; n++) {{",
            "  memcpy(&word, (const char *)weights + 8 * n, 8);",
            "  sum += word * (2 * n + 1);",
            "}",
            f"return sum == {self._checksum}ULL ? TILEWRIGHT_OK : (int)TILEWRIGHT_BAD_WEIGHTS;",
        ]
        yield function(f"static inline int {name}_check_weights({given})", check)
        upload = [
            f"const int status = {name}_check_weights(weights, weights_bytes);",
            "if (status) return status;",
            "if (!device_weights) return TILEWRIGHT_BAD_POINTER;",
            "if (cudaMemcpy(device_weights, weights, weights_bytes, cudaMemcpyHostToDevice) ||",
            "    cudaStreamSynchronize(0)) return TILEWRIGHT_LAUNCH_FAILED;",
            "return TILEWRIGHT_OK;",
        ]
        if is_gpu:
            yield function(
                f"static inline int {name}_upload({given}, void *device_weights)", upload
            )
