"""Detects a TFRecord file whose last record is incomplete, as a killed writer leaves it."""

import os
import struct

_HEADER = struct.Struct("<QI")  # The record's length, and the checksum of those 8 bytes.
_FOOTER_BYTES = 4


def count_records_if_truncated(path: str) -> int | None:
    """Returns the number of complete records if the local file `path` ends inside one, else None.

    A length with a wrong checksum is corruption, not truncation, and gives None.
    """
    with open(path, "rb") as file:
        file_size, offset, record_count = os.fstat(file.fileno()).st_size, 0, 0
        while offset < file_size:
            file.seek(offset)
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                return record_count
            length, checksum = _HEADER.unpack(header)
            offset += _HEADER.size + length + _FOOTER_BYTES
            if offset > file_size:
                return record_count if checksum == _compute_checksum(header[:8]) else None
            record_count += 1
    return None


def _compute_checksum(data: bytes) -> int:
    """Returns the CRC-32C of `data`, masked as the TFRecord format specifies."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
