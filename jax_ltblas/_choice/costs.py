"""Rough costs of memory traffic on an H100, in microseconds."""

LAUNCH = 2.5
BYTES_RATE = 2.8e6


def pass_microseconds(array_bytes: int) -> float:
    """Of a kernel that reads an array and writes one as large."""
    return LAUNCH + 2 * array_bytes / BYTES_RATE
