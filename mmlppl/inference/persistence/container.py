"""The bytes of a saved fit: netCDF groups, the encoded record, and a trailer with the SHA-256 digest of both."""

import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmlppl import __version__
from mmlppl.arrays import Array
from mmlppl.errors import DataError
from mmlppl.files import defer_interrupts

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 3
_FIRST_VERSION_WITH_CHECKSUM = 3
_TRAILER_MARKER = b"mmlppl-sha256:"
_TRAILER_SIZE = len(_TRAILER_MARKER) + hashlib.sha256().digest_size


class Contents(NamedTuple):
    version: int
    tree: xr.DataTree

    def read_record(self) -> tuple[str, list[Array]]:
        """The record's JSON text, and the arrays that it refers to."""
        group = self.tree["mmlppl"].to_dataset()
        arrays = [group[f"array_{index}"].values for index in range(len(group.data_vars) - 1)]
        return group["record"].values.tobytes().decode(), arrays


def build_file(groups: dict[str, xr.Dataset], text: str, arrays: list[Array]) -> bytes:
    import xarray as xr

    variables = {
        f"array_{index}": ([f"array_{index}_{axis}" for axis in range(array.ndim)], array)
        for index, array in enumerate(arrays)
    }
    variables["record"] = (["byte"], np.frombuffer(text.encode(), np.uint8))
    root = xr.Dataset(attrs={"mmlppl_format": FORMAT_VERSION, "mmlppl_version": __version__})
    tree = xr.DataTree.from_dict(groups | {"/": root, "mmlppl": xr.Dataset(variables)})
    with defer_interrupts():  # and in memory, since HDF5 does not survive a full disk
        content = tree.to_netcdf(engine="h5netcdf")
    return b"".join([content, _compute_trailer(content)])  # HDF5 readers ignore trailing bytes


def _compute_trailer(content: bytes | memoryview) -> bytes:
    return _TRAILER_MARKER + hashlib.sha256(content).digest()


def read_file(path: Path) -> Contents:
    """The checksum is verified before HDF5 parses anything, since damaged metadata can crash it."""
    import xarray as xr

    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{str(path)!r} cannot be read: {error.strerror or error}.") from None
    damaged = DataError(f"{path.name} is damaged or was edited: its checksum does not match. Restore or save it again.")
    trailer = content[-_TRAILER_SIZE:]
    has_trailer = trailer.startswith(_TRAILER_MARKER)
    if has_trailer and trailer != _compute_trailer(memoryview(content)[:-_TRAILER_SIZE]):
        raise damaged
    try:
        with defer_interrupts():
            tree = xr.load_datatree(io.BytesIO(content), engine="h5netcdf")
    except OSError, ValueError, KeyError, RuntimeError:
        raise DataError(f"{path.name} is not a saved fit, or it is damaged or cut short.") from None
    version = tree.attrs.get("mmlppl_format")
    if not isinstance(version, int | np.integer):
        raise DataError(f"{path.name} is a netCDF file, but Fit.save did not write it.")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path.name} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade mmlppl."
        )
    if version >= _FIRST_VERSION_WITH_CHECKSUM and not has_trailer:
        raise damaged
    return Contents(int(version), tree)
