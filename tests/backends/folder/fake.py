"""A file server in memory, whose clients may answer any read from any earlier moment, and whose power can be cut."""

import errno
import os
import threading

from pagestore.backends.mounts import SHARED
from pagestore.backends.objects.backend import ObjectBackend
from pagestore.backends.objects.folder import FolderBlobs
from pagestore.backends.objects.folder_files import parent_of
from pagestore.backends.objects.requests import BlobClient
from tests.backends.s3.fake import Request

DIRECTORY = None


def failure(code):
    return OSError(code, os.strerror(code))


def children(tree, folder):
    return [path for path in tree if path and parent_of(path) == folder]


def changed(tree, verb, path, argument=None):
    """The tree, which maps paths to bytes or DIRECTORY, after a call that the server decides."""
    is_there = path in tree
    if tree.get(parent_of(path), b"") is not DIRECTORY or (verb in ("rename", "unlink", "rmdir") and not is_there):
        raise failure(errno.ENOENT)
    if verb == "occupy" and is_there:
        raise failure(errno.EEXIST)
    if verb == "unlink" and tree[path] is DIRECTORY:
        raise failure(errno.EISDIR)
    if (verb == "rmdir" and children(tree, path)) or (verb == "rename" and children(tree, argument)):
        raise failure(errno.ENOTEMPTY)
    if verb in ("unlink", "rmdir"):
        return {other: body for other, body in tree.items() if other != path}
    if verb == "rename":
        moved = {other for other in tree if other == path or other.startswith(f"{path}/")}
        kept = {other: body for other, body in tree.items() if other not in moved}
        return kept | {argument + other.removeprefix(path): tree[other] for other in sorted(moved)}
    return tree | {path: {"write": argument, "occupy": b"", "mkdir": DIRECTORY}[verb]}


class FakeFolder:
    def __init__(self):
        self.history = [{"": DIRECTORY}]
        self.journal = []  # each change, and each sync, in order
        self._lock = threading.Lock()

    def open(self, chance=None):
        """A handle on a host of its own, whose `Files` are its `client`. With `chance`, its reads may be stale."""
        files = FakeFiles(self, chance)
        backend = ObjectBackend(BlobClient(self.blobs(files)), create=True, readonly=False)
        backend.client = files
        return backend

    def blobs(self, files=None):
        return FolderBlobs(files or FakeFiles(self), create=SHARED not in self.history[-1])

    def packs(self):
        return children(self.history[-1], f"{SHARED}/packs")

    def apply(self, verb, *arguments):
        with self._lock:
            if verb != "sync":
                self.history.append(changed(self.history[-1], verb, *arguments))
            self.journal.append((verb, *arguments))

    def after_power_cut(self, steps, chance):
        """The folder after so many steps of the journal, less any changes whose directory was not synced since."""
        synced, kept = set(), []
        for verb, path, *rest in reversed(self.journal[:steps]):
            if verb == "sync":
                synced.add(path)
            elif parent_of(path) in synced or chance.random() < 0.6:
                kept.append((verb, path, *rest))
        folder = FakeFolder()
        for change in reversed(kept):
            try:
                folder.apply(*change)
            except OSError:
                continue
        return folder


class FakeFiles:
    """`hook(request, send)` stands for the network: it may call `send` late, twice or never."""

    root, readonly, identity, was_replaced = "/shared", False, None, False

    def __init__(self, folder, chance=None):
        self.hook = None
        self._spells = {}
        self._folder, self._chance = folder, chance
        self._first = len(folder.history) - 1  # It has cached nothing earlier.

    def names(self, folder):
        return self._look(folder, lambda tree: [path.rpartition("/")[2] for path in children(tree, folder)])

    def size(self, file):
        return self._look(file, lambda tree: len(tree[file]))

    def read(self, file, offset=0, length=-1):
        return self._look(file, lambda tree: tree[file][offset : None if length < 0 else offset + length])

    def look_again(self, name):
        """It never helps."""

    def write(self, file, body):
        self._change("write", file, body)

    def rename(self, old, new):
        self._change("rename", old, new)

    def occupy(self, file, filler=b""):
        self._change("occupy", file)

    def mkdir(self, folder):
        self._change("mkdir", folder)

    def unlink(self, file):
        self._change("unlink", file)

    def rmdir(self, folder):
        self._change("rmdir", folder)

    def sync(self, folder):
        self._folder.apply("sync", folder)

    def _view(self, path):
        """Each part of the store is seen as it is, or for a few calls as it once was."""
        history, part = self._folder.history, path.removeprefix(f"{SHARED}/").partition("/")[0]
        if not self._chance:
            return history[-1]
        if not self._spells.get(part):
            moment = self._chance.choice([-1, -1, self._first, self._chance.randrange(self._first, len(history))])
            self._spells[part] = [moment] * self._chance.randint(1, 8)
        return history[self._spells[part].pop()]

    def _look(self, path, answer):
        def send():
            if path not in (tree := self._view(path)):
                raise failure(errno.ENOENT)
            return answer(tree)

        return self._request("GET", path, send)

    def _change(self, verb, path, *argument):
        def send():
            if verb in ("rename", "occupy", "unlink", "rmdir"):
                changed(self._view(path), verb, path, *argument)  # The cache may refuse without asking the server.
            self._folder.apply(verb, path, *argument)

        self._request(verb, argument[0] if verb == "rename" else path, send)

    def _request(self, verb, path, send):
        return self.hook(Request(verb, path.removeprefix(f"{SHARED}/"), {}), send) if self.hook else send()
