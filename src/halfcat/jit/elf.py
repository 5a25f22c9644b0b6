"""Lays out a position-independent ELF object file for x86-64 or AArch64 as an ``Image``.

The names and formulas of the relocations are those of each architecture's ELF ABI.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from halfcat.jit.image import BASE, Image

SHT_SYMTAB, SHT_RELA = 2, 4
SHF_ALLOC = 2
EM_X86_64, EM_AARCH64 = 62, 183


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Relocation(NamedTuple):
    """Sets ``bits`` bits of a 32-bit word, from bit ``first``, to ``value(target, address of the word)``."""

    value: Callable[[int, int], int]
    first: int = 0
    bits: int = 32
    #: Whether the target is a word that holds the symbol's address, and not the symbol.
    indirect: bool = False


class Architecture(NamedTuple):
    #: Eight bytes that jump to the address in the word that follows them.
    jump: bytes
    #: The type of the relocation that stores a whole address.
    absolute: int
    relocations: dict[int, tuple[Relocation, ...]]


def _page(indirect: bool) -> tuple[Relocation, ...]:
    """ADRP keeps a distance in pages in two fields."""
    return (
        Relocation(lambda target, place: (target >> 12) - (place >> 12), 29, 2, indirect),
        Relocation(lambda target, place: (target >> 12) - (place >> 12) >> 2, 5, 19, indirect),
    )


def _within_page(log_width: int, indirect: bool = False) -> tuple[Relocation, ...]:
    return (Relocation(lambda target, place: (target & 0xFFF) >> log_width, 10, 12, indirect),)


_DISTANCE = Relocation(lambda target, place: target - place)
ARCHITECTURES = {
    EM_X86_64: Architecture(
        jump=bytes.fromhex("ff2502000000cccc"),  # jmp *2(%rip)
        absolute=1,
        relocations={
            **dict.fromkeys((2, 4), (_DISTANCE,)),  # PC32, PLT32
            **dict.fromkeys((9, 41, 42), (_DISTANCE._replace(indirect=True),)),  # GOTPCREL and its variants
        },
    ),
    EM_AARCH64: Architecture(
        jump=struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
        absolute=257,
        relocations={
            261: (_DISTANCE,),  # PREL32
            # JUMP26, CALL26
            **dict.fromkeys((282, 283), (Relocation(lambda target, place: target - place >> 2, 0, 26),)),
            275: _page(indirect=False),  # ADR_PREL_PG_HI21
            277: _within_page(0),  # ADD_ABS_LO12_NC
            # LDST8_ABS_LO12_NC to LDST128_ABS_LO12_NC
            **{kind: _within_page(log_width) for log_width, kind in enumerate((278, 284, 285, 286, 299))},
            311: _page(indirect=True),  # ADR_GOT_PAGE
            312: _within_page(3, indirect=True),  # LD64_GOT_LO12_NC
        },
    ),
}


def lay_out(elf: bytes, exports: dict[str, str]) -> Image:
    """``exports`` has the symbol of each function by its name. A KeyError names what is not supported.

    Every symbol from outside gets a word for its address, after a jump through that word for calls to go to.
    """
    machine, table, count, names = struct.unpack_from("<18xH20xQ12xHH", elf)
    architecture = ARCHITECTURES[machine]
    sections = [Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table:][: 64 * count])]
    content, addresses, frames = bytearray(), [], 0

    def read(section: Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    def text(strings: int, offset: int) -> str:
        return read(sections[strings])[offset:].partition(b"\0")[0].decode()

    def append(data: bytes, alignment: int) -> int:
        content.extend(bytes(-len(content) % max(alignment, 1)) + data)
        return len(content) - len(data)

    starts = {}
    for index, section in enumerate(sections):
        if section.flags & SHF_ALLOC:
            starts[index] = append(read(section), section.alignment)
            if text(names, section.name) == ".eh_frame":
                frames = starts[index]
                append(bytes(4), 1)  # a record of length 0 ends them

    (symbol_table,) = (section for section in sections if section.type == SHT_SYMTAB)
    symbols, imported = [], set()
    for offset, index, value in struct.iter_unpack("<I2xHQ8x", read(symbol_table)):
        name = text(symbol_table.link, offset)
        if name and not index:
            value = append(architecture.jump + bytes(8), 16)
            addresses.append((value + len(architecture.jump), name, 0))
            imported.add(name)
        symbols.append((name, starts.get(index, 0) + value))

    for section in sections:
        if section.type == SHT_RELA and section.info in starts:
            for offset, kind, index, addend in struct.iter_unpack("<QIIq", read(section)):
                place, (name, target) = starts[section.info] + offset, symbols[index]
                if kind == architecture.absolute:
                    addresses.append(
                        (place, name, addend) if name in imported else (place, BASE, target + addend)
                    )
                    continue
                for value, first, bits, indirect in architecture.relocations[kind]:
                    if indirect and name not in imported:
                        raise KeyError(f"an indirect use of {name}")
                    field = value(target + addend + indirect * len(architecture.jump), place)
                    (word,), mask = struct.unpack_from("<I", content, place), (1 << bits) - 1 << first
                    struct.pack_into("<I", content, place, word & ~mask | field << first & mask)
    offsets = dict(symbols)
    return Image(
        {name: offsets[symbol] for name, symbol in exports.items()}, addresses, frames, bytes(content)
    )
