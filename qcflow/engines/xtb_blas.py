"""Redirect tblite's calls from the reference BLAS and LAPACK of its Linux wheel to SciPy's optimised ones.

Only the global offset table (GOT) of tblite's extension module is modified. Unlike loading a BLAS with
RTLD_GLOBAL, this changes no symbol of another library and does not depend on the import order.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import cython_blas, cython_lapack
from tblite import library as tblite_library
from threadpoolctl import ThreadpoolController

# The double-precision routines that tblite calls on matrices of the size of the basis or the SCF mixer.
_ROUTINE_NAMES = (
    *("dgemm", "dgemv", "dsymm", "dsymv", "dsyrk", "dtrsm"),
    *("dgetrf", "dgetrs", "dpotrf", "dsyevd", "dsyevr", "dsygst"),
)
# auditwheel's name for a bundled reference library with 32-bit integers; ILP64 is libblas64. The dftd4 wheel
# bundles the same libraries, and the first copy to be loaded serves both packages.
_REFERENCE_LIBRARY_PATTERN = re.compile(r"\.libs/lib(blas|lapack)-[0-9a-f]+\.so[.0-9]*$")
_MEMORY_MAP_PATH = Path("/proc/self/maps")

_ELF64_LITTLE_ENDIAN_MAGIC = b"\x7fELF\x02\x01"
_SHT_RELA = 4
_JUMP_SLOT_TYPES = (7, 1026)  # R_X86_64_JUMP_SLOT, R_AARCH64_JUMP_SLOT
_ELF_HEADER = np.dtype({"names": ["shoff", "shnum"], "formats": ["<u8", "<u2"], "offsets": [40, 60]})
_SECTION_HEADER = np.dtype(
    {
        "names": ["type", "offset", "size", "link"],
        "formats": ["<u4", "<u8", "<u8", "<u4"],
        "offsets": [4, 24, 32, 40],
        "itemsize": 64,
    }
)
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMBOL = np.dtype({"names": ["name"], "formats": ["<u4"], "itemsize": 24})


class _MemoryRegion(NamedTuple):
    addresses: range
    is_writable: bool
    path: str


@contextmanager
def use_optimized_blas() -> Iterator[None]:
    """Run tblite with SciPy's BLAS if its own is the reference one; the redirection outlasts the context.

    That BLAS runs on one thread, like the reference: its pool would compete with tblite's OpenMP threads,
    which busy-wait between parallel regions.
    """
    with _redirect_tblite_blas().limit(limits=1):
        yield


@cache
def _redirect_tblite_blas() -> ThreadpoolController:
    """Redirect tblite's BLAS, and return a controller of the thread pools that this adds to tblite's."""
    extension_paths = Path(tblite_library.__file__).parent.glob("_libtblite*.so")
    rebound_names = [name for path in extension_paths for name in redirect_reference_blas(path)]
    return ThreadpoolController().select(threading_layer=["pthreads"] if rebound_names else [])


def redirect_reference_blas(library_path: Path) -> list[str]:
    """Bind the loaded library at `library_path` to SciPy's routines, and return the names of those rebound.

    A routine is rebound only if its GOT entry is writable and points into a wheel's reference library, so
    the call has no effect on a conda or source build, or on another platform than 64-bit Linux.
    """
    try:
        regions = _read_memory_regions()
        slot_offsets = _read_jump_slot_offsets(library_path)
    except (OSError, ValueError, IndexError):
        return []
    library_regions = [region for region in regions if region.path == str(library_path.resolve())]
    if not library_regions:
        return []
    base_address = library_regions[0].addresses.start
    reference_regions = [region for region in regions if _REFERENCE_LIBRARY_PATTERN.search(region.path)]
    rebound_names = []
    for name in _ROUTINE_NAMES:
        if f"{name}_" not in slot_offsets:
            continue
        slot_address = base_address + slot_offsets[f"{name}_"]
        if not any(region.is_writable and slot_address in region.addresses for region in library_regions):
            continue
        slot = ctypes.c_uint64.from_address(slot_address)
        scipy_address = _get_scipy_routine_address(name)
        if scipy_address and any(slot.value in region.addresses for region in reference_regions):
            slot.value = scipy_address
            rebound_names.append(name)
    return rebound_names


def _read_memory_regions() -> list[_MemoryRegion]:
    """Read the memory mappings of this process, in ascending order of address."""
    regions = []
    for line in _MEMORY_MAP_PATH.read_text(errors="surrogateescape").splitlines():
        columns = line.split(maxsplit=5)
        start, stop = (int(address, 16) for address in columns[0].split("-"))
        regions.append(_MemoryRegion(range(start, stop), "w" in columns[1], "".join(columns[5:])))
    return regions


def _read_jump_slot_offsets(library_path: Path) -> dict[str, int]:
    """Read the offset of each function's GOT entry from the load address, by symbol name."""
    image = library_path.read_bytes()
    if not image.startswith(_ELF64_LITTLE_ENDIAN_MAGIC):
        return {}
    section_table_offset, section_count = np.frombuffer(image, _ELF_HEADER, 1).item()
    sections = np.frombuffer(image, _SECTION_HEADER, section_count, section_table_offset)

    def read_section(section: np.void) -> bytes:
        return image[section["offset"] : section["offset"] + section["size"]]

    slot_offsets = {}
    for section in sections[sections["type"] == _SHT_RELA]:
        symbol_section = sections[section["link"]]
        name_offsets = np.frombuffer(read_section(symbol_section), _SYMBOL)["name"].tolist()
        string_table = read_section(sections[symbol_section["link"]])
        relocations = np.frombuffer(read_section(section), _RELOCATION)
        for offset, _, symbol_index, _ in relocations[
            np.isin(relocations["type"], _JUMP_SLOT_TYPES)
        ].tolist():
            name_offset = name_offsets[symbol_index]
            name = string_table[name_offset : string_table.index(0, name_offset)]
            slot_offsets[name.decode()] = offset
    return slot_offsets


def _get_scipy_routine_address(name: str) -> int | None:
    """Return the address of SciPy's Cython wrapper of `name`; None unless it takes 32-bit integers."""
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__.get(name)
    if capsule is None:
        return None
    # Private prototypes, because other libraries set the types of the shared `ctypes.pythonapi` attributes.
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    c_signature = get_name(capsule)
    return get_pointer(capsule, c_signature) if re.search(rb"[( ]int \*", c_signature) else None
