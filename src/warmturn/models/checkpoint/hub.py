"""Lists and downloads the files of a model on the Hugging Face hub."""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile

from warmturn.errors import ModelError
from warmturn.settings import format_size

log = logging.getLogger(__name__)

_SNAPSHOT = re.compile(r"/models--(?P<repo>[^/]+)/snapshots/[0-9a-f]+(?P<file>/.+)?$")


def name_of(path: Path) -> str:
    """Return the hub's name for a checkpoint that it has downloaded, or else the whole path."""
    whole = path.absolute().as_posix()
    if found := _SNAPSHOT.search(whole):
        return found["repo"].replace("--", "/") + (found["file"] or "")
    return os.path.normpath(whole).encode(errors="replace").decode()


def snapshot_of(path: Path) -> Path | None:
    """Return the copy of a repository that a file is in, if it was downloaded from the hub."""
    whole = path.absolute().as_posix()
    found = _SNAPSHOT.search(whole)
    return Path(whole.removesuffix(found["file"] or "")) if found else None


class Repo:
    """One revision of a repository. Without the hub, it has the files that were downloaded."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision
        self._cache = Path(hub.constants.HF_HUB_CACHE).expanduser()
        self._offline = False
        # The size of each file, and the name under which the hub's cache keeps its content. Both
        # are by the file's path in the repository.
        self.sizes: dict[str, int] = {}
        self._blobs: dict[str, str] = {}
        with self._explaining_errors():
            self._list()

    @property
    def listed(self) -> str:
        """What `sizes` covers, for a message that says what is not there."""
        if self._offline:
            return f"the downloaded part of {self.name} (the hub is not available)"
        return self.name

    def download(self, patterns: Collection[str]) -> Path:
        """Fetch the files that match, and return the folder that has them."""
        with self._explaining_errors():
            return self._snapshot(list(patterns))

    def download_file(self, file: str) -> Path:
        with self._explaining_errors():
            path = hub.hf_hub_download(
                self.name, file, revision=self._revision, local_files_only=self._offline
            )
        return Path(path)

    @contextmanager
    def streaming(self, file: str) -> Iterator[BinaryIO]:
        """Yield a file to read from its start. Only what is read is fetched, and none is kept."""
        path = f"{self.name}/{file}"
        with (
            self._explaining_errors(),
            hub.HfFileSystem().open(path, block_size=0, revision=self._revision) as stream,
        ):
            yield cast(BinaryIO, stream)

    def size_of(self, files: Collection[str]) -> int:
        return sum(self.sizes.get(file, 0) for file in files)

    def bytes_to_fetch(self, files: Collection[str]) -> int:
        """Return how much of these files has not been downloaded yet."""
        if self._offline:
            return 0
        blobs = self._cache / f"models--{self.name.replace('/', '--')}" / "blobs"
        total = 0
        for file in self.sizes.keys() & files:
            # The pattern also matches a download that was interrupted.
            present = (path.stat().st_size for path in blobs.glob(f"{self._blobs[file]}*"))
            total += max(0, self.sizes[file] - max(present, default=0))
        return total

    def require_disk(self, size: int) -> None:
        """Raise unless there is room to download `size` bytes."""
        folder = next(path for path in (self._cache, *self._cache.parents) if path.exists())
        free = shutil.disk_usage(folder).free
        if size > free:
            raise ModelError(
                f"{self.name} needs a download of {format_size(size)}, and {self._cache} has "
                f"{format_size(free)} free: make room, or set HF_HOME to a folder on a larger disk"
            )

    def _list(self) -> None:
        try:
            # A listing has no time limit, and is tried again and again. This call fails quickly.
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            hub.model_info(self.name, revision=self._revision, timeout=timeout)
            entries = list(hub.list_repo_tree(self.name, recursive=True, revision=self._revision))
        except Exception as error:  # the hub's and its HTTP client's have no common base class
            with suppress(errors.LocalEntryNotFoundError):
                self._list_downloaded()
                log.info("using only the downloaded files of %s: %s", self.name, error)
                return
            raise
        for entry in entries:
            if isinstance(entry, RepoFile):
                self.sizes[entry.path] = entry.size
                self._blobs[entry.path] = entry.lfs.sha256 if entry.lfs else entry.blob_id

    def _list_downloaded(self) -> None:
        self._offline = True
        folder = self._snapshot([])
        for path in folder.rglob("*"):
            if path.is_file():
                self.sizes[path.relative_to(folder).as_posix()] = path.stat().st_size

    def _snapshot(self, patterns: list[str]) -> Path:
        folder = hub.snapshot_download(
            self.name,
            revision=self._revision,
            allow_patterns=patterns,
            local_files_only=self._offline,
        )
        return Path(folder)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        name = self.name
        if isinstance(error, errors.HFValidationError):
            return (
                f"{name!r} is neither a folder nor a Hugging Face model id: check the path, or "
                "give an id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated: accept its terms on the hub, and run `hf auth login`"
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{name} is neither a folder nor a model that you can see on the hub: check its "
                "spelling, which is OWNER/REPO. For a private model, run `hf auth login`"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{name} has no branch, tag or commit {self._revision!r} on the hub: correct the "
                "revision, or leave it out"
            )
        return (
            f"{name} is not a folder, and fetching it from the hub failed: "
            f"{str(error).rstrip('.')}. Check the name and the network (HTTPS_PROXY, HF_ENDPOINT), "
            "or give a folder or a GGUF file on this machine"
        )
