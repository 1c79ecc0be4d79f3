"""Stores the kernels that TensorRT-RTX has compiled for a plan, in `X.engine.kernels`."""

import logging
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import msgspec

from trtsmith.core.cache import FOLDER_LIMIT, CacheEntry
from trtsmith.errors import InputError
from trtsmith.formats import versioned

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_INDEX = "kernels.json"


@dataclass(frozen=True)
class Owner:
    """All that kernels are compiled for."""

    plan_sha256: str
    tensorrt: str  # Its version.
    gpu: str  # Its name.

    def cached(self, profile: int) -> CacheEntry:
        """Return where this machine keeps those of a profile."""
        return CacheEntry("kernels", *astuple(self), profile)


def kernels_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.kernels")


def write_kernels(path: Path, owner: Owner, by_profile: Mapping[int, bytes]) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        index = {"format_version": FORMAT_VERSION, **asdict(owner)}
        archive.writestr(_INDEX, msgspec.json.encode(index))
        for profile, blob in by_profile.items():
            archive.writestr(f"{profile}.bin", blob)


class ShippedKernels:
    """Those that came with a plan. Doing without them only costs time, so nothing here raises."""

    def __init__(self, plan: Path, owner: Owner) -> None:
        self._path, self._owner, self._is_refused = kernels_path(plan.absolute()), owner, False

    def read(self, profile: int) -> bytes | None:
        if self._is_refused or not self._path.is_file():
            return None
        try:
            with (
                versioned.reading(f"'{self._path}'", "Copy it again, or delete it."),
                zipfile.ZipFile(self._path) as archive,  # It checks each member's CRC.
            ):
                versioned.require_at_most(archive, FOLDER_LIMIT)
                found = msgspec.convert(
                    versioned.parse(archive.read(_INDEX), FORMAT_VERSION), Owner
                )
                if found == self._owner:
                    name = f"{profile}.bin"
                    return archive.read(name) if name in archive.namelist() else None
            why = self._difference(found)
        except InputError as error:
            why = str(error)
        self._is_refused = True
        log.warning("Kernels are compiled again. %s", why)
        return None

    def _difference(self, found: Owner) -> str:
        if found.plan_sha256 != (own := self._owner).plan_sha256:
            return f"'{self._path}' belongs to another build. Copy the engine's own, or delete it."
        return (
            f"'{self._path}' is for {found.gpu} with TensorRT-RTX {found.tensorrt}, and this is "
            f"{own.gpu} with {own.tensorrt}. A build on such a machine brings kernels that fit."
        )
