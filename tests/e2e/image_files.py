"""Writes the kinds of PNG and TIFF that Pillow cannot. Samples are (height, width, bands)."""

import struct
import zlib

import numpy as np


def packed_rows(samples, bits, order=">"):
    """The bytes of each row, which ends on a whole byte."""
    rows = samples.reshape(len(samples), -1)
    if bits == 8 * rows.itemsize:
        return [row.astype(row.dtype.newbyteorder(order)).tobytes() for row in rows]
    digits = rows[..., None] >> np.arange(bits)[::-1] & 1
    return [np.packbits(row).tobytes() for row in digits]


def png(path, samples, bits=None, before=(), after=()):
    """`before` and `after` are further chunks around the pixels, as (type, content)."""
    height, width, bands = samples.shape
    bits = bits or 8 * samples.itemsize
    header = struct.pack(">IIBBxxx", width, height, bits, [0, 4, 2, 6][bands - 1])
    pixels = zlib.compress(b"".join(b"\0" + row for row in packed_rows(samples, bits)))
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in [(b"IHDR", header), *before, (b"IDAT", pixels), *after, (b"IEND", b"")]:
        content += struct.pack(f">I4s{len(body)}sI", len(body), kind, body, zlib.crc32(kind + body))
    path.write_bytes(content)


def tiff(path, samples, bits=None, tile=None, rows=3, planar=False, order="<", **more):
    """Further keywords: `deflate`, `overview`, and `tags` as {number: [values] or bytes}."""
    content = bytearray(b"II*\0...." if order == "<" else b"MM\0*....")
    link = 4
    for page, image in enumerate([samples, samples[::2, ::2]][: 1 + more.get("overview", 0)]):
        height, width, bands = image.shape
        down, across = (tile, tile) if tile else (rows, width)
        if tile:
            image = np.pad(image, ((0, -height % tile), (0, -width % tile), (0, 0)))
        tags = {254: [page], 256: [width], 257: [height], 277: [bands], 284: [1 + planar]}
        tags[258] = [bits or 8 * image.itemsize] * bands
        tags[259] = [8 if more.get("deflate") else 1]
        tags[262] = [2 if bands in (3, 4) else 1]
        tags[339] = [" uif".index(image.dtype.kind)] * bands
        offsets, lengths = [], []
        for plane in np.split(image, bands if planar else 1, axis=2):
            for top in range(0, height, down):
                for left in range(0, width, across):
                    part = plane[top : top + down, left : left + across]
                    block = b"".join(packed_rows(part, tags[258][0], order))
                    block = zlib.compress(block) if more.get("deflate") else block
                    offsets.append(len(content))
                    lengths.append(len(block))
                    content += block
        if tile:
            tags |= {322: [tile], 323: [tile], 324: offsets, 325: lengths}
        else:
            tags |= {278: [rows], 273: offsets, 279: lengths}
        entries = b""
        for number, values in sorted((tags | more.get("tags", {})).items()):
            is_text = isinstance(values, bytes)
            body = values if is_text else struct.pack(f"{order}{len(values)}I", *values)
            if len(body) > 4:
                content += body
                body = struct.pack(order + "I", len(content) - len(body))
            entries += struct.pack(order + "HHI4s", number, 2 if is_text else 4, len(values), body)
        struct.pack_into(order + "I", content, link, len(content))
        content += struct.pack(order + "H", len(entries) // 12) + entries + bytes(4)
        link = len(content) - 4
    path.write_bytes(content)
