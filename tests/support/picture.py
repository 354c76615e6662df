"""A made-up picture: a red disc and a blue square on white."""

import struct
import zlib

import numpy as np

WIDTH, HEIGHT = 512, 256


def save_picture(path):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    pixels = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
    pixels[np.hypot(rows - 128, columns - 140) < 90] = (220, 20, 20)
    pixels[48:208, 300:460] = (20, 40, 220)
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0)  # 8-bit RGB
    lines = b"".join(b"\0" + line.tobytes() for line in pixels)
    chunks = [_chunk(b"IHDR", header), _chunk(b"IDAT", zlib.compress(lines)), _chunk(b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return path


def _chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
