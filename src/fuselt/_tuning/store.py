"""The tuning file: versioned JSON, written atomically under a lock that processes share.

{"format": "fuselt-tuning", "version": 2,
 "choices": {"<GPU> | cuBLAS <version> | <options>": {"<problem>": {"<backend>": {<its Config>}}}}}

A file of version 1 is converted as it is read, and the first write replaces it with version 2.
"""

import fcntl
import json
import threading
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, get_type_hints

from fuselt._backends import BACKENDS
from fuselt._files import write_atomically
from fuselt._plan.builder import Backend, Choice, Config
from fuselt._planner.routes import STORED_REWRITES

FILE_NAME = "tuning.json"
FORMAT, VERSION = "fuselt-tuning", 2


class _UnusableFileError(Exception):
    """The file is not one that this release can read, or may overwrite."""


def stored_routes() -> dict[str, Backend[Any] | None]:
    """Map each name that a stored choice may use to its backend, or to None for a rewrite."""
    return {**{backend.key: backend for backend in BACKENDS}, **dict.fromkeys(STORED_REWRITES)}


def encode_choice(choice: Choice) -> dict[str, Any]:
    """Convert a choice to a dict that can be written as JSON."""
    return {name: None if config is None else config._asdict() for name, config in choice.items()}


def decode_choice(record: Any) -> Choice | None:
    """Return the choice in a record, or None if it is damaged or has an unknown name in it."""
    routes = stored_routes()
    try:
        return {name: _config_of(routes[name], fields) for name, fields in record.items()}
    except (AttributeError, KeyError, ValueError):
        return None


def _config_of(backend: Backend[Any] | None, fields: Any) -> Config | None:
    if fields is None or backend is None:
        return None
    types = get_type_hints(backend.Config)
    has_types = all(isinstance(value, types[name]) for name, value in fields.items())
    if not (has_types and backend.is_valid(config := backend.Config(**fields))):
        raise ValueError(fields)
    return config


def _from_version_1(record: Any) -> dict[str, Any]:
    """Convert a record from version 1 of the file format to version 2.

    A damaged record is put under a name that no backend has, so that it is kept but never used.
    """
    damaged = {"damaged in version 1": record}
    try:
        route, fuses, text = record["route"], record["fuse_activation"], record["algorithm"]
        is_padded = {None: None, "skinny": None, "padded": True, "unpadded": False}[route]
        algorithm = None if text is None else bytes.fromhex(text).hex()
    except (KeyError, TypeError, ValueError):
        return damaged
    if route is None and fuses is True and algorithm is None:
        return {}
    library = {
        "is_padded": is_padded,
        "may_interleave": route is None,
        "fuses_activation": fuses,
        "algorithm": algorithm,
    }
    upgraded = ({"skinny": None} if route == "skinny" else {}) | {"cublaslt": library}
    return damaged if decode_choice(upgraded) is None else upgraded


class Store:
    """The tuned choices in one folder's tuning file, or only in memory if the folder is None."""

    def __init__(self, folder: Path | None) -> None:
        self.path = None if folder is None else folder / FILE_NAME
        self._lock = threading.Lock()
        self._has_warned = False
        self._unsaved: dict[tuple[str, str], Choice] = {}
        self._sections: dict[str, Any] = {}
        self._stamp: tuple[int, ...] | None = None

    def get(self, section: str, key: str) -> Choice | None:
        """Return the stored choice, or None. The file is read again if it has changed."""
        with self._lock:
            if (section, key) in self._unsaved:
                return self._unsaved[section, key]
            self._refresh()
            return decode_choice(self._sections.get(section, {}).get(key))

    def keys(self, section: str) -> list[str]:
        """Return the keys that have a stored choice in `section`."""
        with self._lock:
            self._refresh()
            unsaved = (key for known, key in self._unsaved if known == section)
            return [*self._sections.get(section, ()), *unsaved]

    def put(self, section: str, key: str, choice: Choice) -> None:
        """Add a choice to the file, or keep it in memory if the file cannot be written."""
        with self._lock:
            self._unsaved[section, key] = choice
            if self.path is None:
                return
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.with_suffix(".lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    sections = _read(self.path)
                    if self.path.exists() and not self.path.stat().st_mode & 0o222:
                        raise _UnusableFileError("it is read-only")
                    sections.setdefault(section, {})[key] = encode_choice(choice)
                    document = {"format": FORMAT, "version": VERSION, "choices": sections}
                    write_atomically(self.path, json.dumps(document, indent=1).encode() + b"\n")
            except (OSError, _UnusableFileError) as error:
                self._warn(f"tuned choices are not saved to {self.path}: {error}")
            else:
                del self._unsaved[section, key]

    def _refresh(self) -> None:
        if self.path is None:
            return
        try:
            status = self.path.stat()
        except OSError:
            self._sections, self._stamp = {}, None
            return
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._stamp:
            self._sections, self._stamp = {}, stamp
            try:
                self._sections = _read(self.path)
            except (OSError, _UnusableFileError) as error:
                self._warn(f"the tuning file {self.path} is ignored and left as it is: {error}")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        raise _UnusableFileError("it is not valid JSON; delete it to start afresh") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _UnusableFileError("it is not fuselt's; set tuning_cache to another folder")
    if document.get("version") not in (1, VERSION):
        raise _UnusableFileError(
            f"it has format version {document.get('version')!r} and this release reads up to "
            f"{VERSION}; upgrade fuselt, or set tuning_cache to another folder"
        )
    sections = document.get("choices")
    if not isinstance(sections, dict) or not all(isinstance(s, dict) for s in sections.values()):
        raise _UnusableFileError("its choices are damaged; delete it to start afresh")
    if document["version"] == 1:
        return {
            name: {key: _from_version_1(record) for key, record in section.items()}
            for name, section in sections.items()
        }
    return sections


@lru_cache(maxsize=16)
def store_for(folder: Path | None) -> Store:
    """Return the `Store` for the tuning file in `folder`."""
    return Store(folder)
