"""A stand-in for the Hugging Face hub, which serves folders and notes what is fetched."""

import hashlib
from fnmatch import fnmatch

import pytest
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile


class FakeHub:
    """Has one repository. `revisions` maps each of its revisions to a folder."""

    def __init__(self, monkeypatch, cache, revisions):
        self.revisions = revisions
        self.sizes = {}  # reported in place of the files' own
        self.fetched = []
        self.reachable = True
        self._cache = cache / "models--owner--name"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.model_info", self._info)
        monkeypatch.setattr("huggingface_hub.list_repo_tree", self._list)
        monkeypatch.setattr("huggingface_hub.snapshot_download", self._snapshot)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", self._file)
        monkeypatch.setattr("huggingface_hub.HfFileSystem.open", self._stream)

    def _files(self, revision):
        folder = self.revisions[revision or "main"]
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path for path in paths}

    def _info(self, name, revision, timeout):
        if not self.reachable:
            raise ConnectionError("no route to the hub")

    def _list(self, name, recursive, revision):
        if not self.reachable:
            pytest.fail("the real listing would keep trying for many seconds")
        for file, path in self._files(revision).items():
            size = self.sizes.get(file, path.stat().st_size)
            yield RepoFile(path=file, size=size, oid=_blob(path))

    def _snapshot(self, name, revision, allow_patterns, local_files_only):
        snapshot = self._cache / "snapshots" / (revision or "main")
        if local_files_only:
            if not snapshot.exists():
                raise errors.LocalEntryNotFoundError("nothing was downloaded")
            return str(snapshot)
        assert self.reachable
        for file, path in self._files(revision).items():
            link = snapshot / file
            if any(fnmatch(file, pattern) for pattern in allow_patterns) and not link.exists():
                self.fetched.append(file)
                blob = self._cache / "blobs" / _blob(path)
                blob.parent.mkdir(parents=True, exist_ok=True)
                blob.write_bytes(path.read_bytes())
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(blob)
        return str(snapshot)

    def _stream(self, path, block_size, revision):
        assert self.reachable
        return self._files(revision)[path.removeprefix("owner/name/")].open("rb")

    def _file(self, name, file, revision, local_files_only):
        return f"{self._snapshot(name, revision, [file], local_files_only)}/{file}"


def _blob(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
