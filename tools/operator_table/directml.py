"""Read DirectML's list of kernels out of a Windows wheel, which cannot be run here.

The list is a constant array in onnxruntime.dll: operatorRegistrationInformationTable, in OperatorRegistration.cpp.
"""

import struct
import zipfile

from tools.operator_table.registrations import UNBOUNDED

LIBRARY = "onnxruntime/capi/onnxruntime.dll"
# An element: the operator, its version and its domain; two functions and the aliases; the names of its type constraints
# and their masks, each as a length and an address; and what only the graph compiler needs.
ELEMENT = struct.Struct("<Qi4xQ56xQQQQ48x")
# The bits of a mask, from the second on.
TYPES = "float uint4 int4 uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64"
DOMAINS = ("", "com.microsoft", "com.microsoft.dml")
KNOWN = b"\0GroupQueryAttention\0"  # the search starts from this element


class Image:
    """A PE file, read by the addresses that it has in memory."""

    def __init__(self, data):
        self.data = data
        (header,) = struct.unpack_from("<I", data, 0x3C)
        count, optional_size, base = struct.unpack_from("<6xH12xH26xQ", data, header)
        listed = (struct.unpack_from("<12xIII", data, header + 24 + optional_size + 40 * at) for at in range(count))
        self._sections = [(base + address, size, offset) for address, size, offset in listed]

    def address(self, at):
        return next(start + at - offset for start, size, offset in self._sections if 0 <= at - offset < size)

    def offset(self, address):
        return next(
            (offset + address - start for start, size, offset in self._sections if 0 <= address - start < size), None
        )

    def text(self, address):
        at = self.offset(address)
        return None if at is None else self.data[at : self.data.index(b"\0", at)].decode("latin-1")

    def words(self, address, count):
        return struct.unpack_from(f"<{count}Q", self.data, self.offset(address))


def kernel_at(image, at):
    """As survey.py lists a kernel, or None if no element is there."""
    name, since, domain, count, names, same_count, masks = ELEMENT.unpack_from(image.data, at)
    if image.text(domain) not in DOMAINS or count != same_count or not count or image.text(name) is None:
        return None
    constraints = {
        image.text(constraint): [f"tensor({each})" for bit, each in enumerate(TYPES.split(), 1) if mask >> bit & 1]
        for constraint, mask in zip(image.words(names, count), image.words(masks, count), strict=True)
    }
    return [image.text(domain), image.text(name), since, UNBOUNDED, constraints]


def kernels(wheel):
    with zipfile.ZipFile(wheel) as archive:
        image = Image(archive.read(LIBRARY))
    at = image.data.index(struct.pack("<Q", image.address(image.data.index(KNOWN) + 1)))
    while kernel_at(image, at - ELEMENT.size):
        at -= ELEMENT.size
    found = []
    while kernel := kernel_at(image, at):
        found.append(kernel)
        at += ELEMENT.size
    assert any(name == "Add" for _, name, *_ in found), "the elements have another layout in this release"
    return found
