"""Keep DINOv2's tokens on disk, so that an image goes through the network once for all fits.

A file is named by the hash of the network's input, weights and precision. It holds a checksum and the tokens in
float16, and neither pixels nor paths. The cache only saves time: results are the same with or without its files.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from platformdirs import user_cache_path
from torch import Tensor

from mmseg_vbll.io.atomic import PARTIAL_SUFFIX, atomic_write
from mmseg_vbll.log import logger
from mmseg_vbll.models.backbones.dinov2 import Dinov2
from mmseg_vbll.models.backbones.frozen import token_source
from mmseg_vbll.models.backbones.int8 import version_of

#: Names another folder for the cache, or is "off".
VARIABLE = "MMSEG_VBLL_CACHE"
# Raise it when the files' layout or Dinov2's arithmetic changes. Files of other versions then age out.
_VERSION = 1
_SUFFIX, _CHECKSUM_BYTES = ".tokens", 32
_MOST_BYTES, _MOST_DAYS = 4 * 2**30, 30
# The cache must not take the room that the model needs.
_LEAST_FREE_BYTES = 2**30

_weight_hashes: WeakKeyDictionary[Dinov2, tuple[list[tuple[int, int]], bytes]] = WeakKeyDictionary()


def cache_folder() -> Path | None:
    """Return where the tokens are kept by default, or None if the cache is off."""
    setting = os.environ.get(VARIABLE)
    if setting == "off":
        return None
    return (Path(setting).expanduser() if setting else user_cache_path("mmseg-vbll")) / "features"


def _raw(values: Tensor) -> memoryview:
    return values.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _weights_hash(network: Dinov2) -> bytes:
    """Hashing 88 MB takes a while, so it is repeated only after the weights have changed."""
    stamp = list(map(version_of, network.parameters()))
    if network not in _weight_hashes or _weight_hashes[network][0] != stamp:
        digest = hashlib.sha256()
        for weights in network.parameters():
            digest.update(_raw(weights))
        _weight_hashes[network] = stamp, digest.digest()
    return _weight_hashes[network][1]


def _key(network: Dinov2, image: Tensor) -> str:
    device = image.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else image.dtype
    dtype = torch.int8 if network.uses_int8(image) else dtype
    # Kinds of CPU round differently, which 8-bit integers magnify, and a cluster's machines share one folder.
    cpu = torch.backends.cpu.get_cpu_capability()
    digest = hashlib.sha256(f"{_VERSION} {network} {device} {cpu} {dtype} {image.shape}".encode())
    digest.update(_weights_hash(network))
    digest.update(_raw(image))
    return digest.hexdigest()


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> Tensor | None:
    """Return a file's values, flat, or None if it is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return torch.frombuffer(bytearray(content), dtype=torch.float16)


def _prune(folder: Path, room: int) -> None:
    """Delete the files that are too old, and the least recently used ones until `room` more bytes fit."""
    files = []
    for path in folder.iterdir():
        # Another process may be pruning too.
        with suppress(FileNotFoundError):
            if path.suffix == _SUFFIX or path.name.endswith(PARTIAL_SUFFIX):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
    oldest = time.time() - _MOST_DAYS * 86400
    for used, size, path in sorted(files, reverse=True):
        room += size
        if room > _MOST_BYTES or used < oldest:
            path.unlink(missing_ok=True)


class _Cache:
    """Stands in for a call of Dinov2."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._can_write = folder, True

    def __call__(self, network: Dinov2, images: Tensor) -> Tensor:
        size = [side // network.patch for side in images.shape[2:]]
        tokens = [self._tokens(network, image).to(images).view(*size, -1) for image in images]
        return torch.stack(tokens).movedim(-1, 1)

    def _tokens(self, network: Dinov2, image: Tensor) -> Tensor:
        path = self._folder and self._folder / f"{_key(network, image)}{_SUFFIX}"
        if path and (stored := _read(path)) is not None:
            return stored
        # The layout in memory changes the rounding too, and is not in the key.
        tokens = network(image[None].contiguous()).movedim(1, -1).flatten().half().cpu()
        if path and self._can_write:
            try:
                self._write(path, _raw(tokens))
            except OSError as error:
                self._can_write = False
                logger.warning(
                    f"The images' features are not kept in {path.parent} ({error.strerror or error}), so they "
                    f"will be computed again. Set {VARIABLE} to another folder, or to off."
                )
        return tokens

    @staticmethod
    def _write(path: Path, content: memoryview) -> None:
        folder = path.parent
        if not folder.is_dir():
            # Tokens are enough to redraw an image roughly, so only their owner may read them.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            logger.info(f"The images' features are kept in {folder}. Set {VARIABLE} to another folder, or to off.")
        _prune(folder, _CHECKSUM_BYTES + len(content))
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise OSError("the disk is nearly full")
        with atomic_write(path) as file:
            file.write(_checksum(path, content) + content)


@contextmanager
def cached_features(folder: Path | None = None) -> Iterator[None]:
    """Make every FrozenDinov2 that this thread runs read and keep its tokens in `folder`.

    The default is the folder of an enclosing `cached_features`, or else `cache_folder()`.
    """
    enclosing = token_source.get()
    previous = token_source.set(_Cache(folder) if folder else enclosing or _Cache(cache_folder()))
    try:
        yield
    finally:
        token_source.reset(previous)
