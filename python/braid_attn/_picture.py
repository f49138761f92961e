"""Shows uint8 ``[height, width]`` pixels, in which 0 is hidden and 255 is visible."""

import struct
import zlib

from torch import Tensor

IMAGE_SIZE = 384


def to_text(pixels: Tensor) -> str:
    def shade(pixel: int) -> str:
        return "·" if pixel == 0 else "█" if pixel == 255 else "░▒▓"[pixel * 3 // 255]

    return "\n".join("".join(map(shade, row)) for row in pixels.tolist())


def to_png(pixels: Tensor) -> bytes:
    """Gray, with what is visible dark. A small picture is enlarged."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    zoom = max(IMAGE_SIZE // max(pixels.shape), 1)
    grays = (230 - pixels.int() * 200 // 255).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
    header = struct.pack(">IIBBBBB", grays.shape[1], grays.shape[0], 8, 0, 0, 0, 0)
    rows = b"".join(bytes([0, *row]) for row in grays.tolist())
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
