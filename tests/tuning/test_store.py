"""The tuning file."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuselt._planning.builder import Choice
from fuselt._tuning.store import FILE_NAME, Store
from support import each, run_python, run_threads
from support.planning_gpu import warned

pytestmark = pytest.mark.filterwarnings("error")

CHOICE = Choice("padded", False, bytes(range(64)))
RECORD = {"route": "skinny", "fuse_activation": True, "algorithm": None}

# Users have files like this one, so no later release may stop reading it.
VERSION_1 = """{
 "format": "fuselt-tuning",
 "version": 1,
 "choices": {
  "a GPU": {
   "default": {"route": null, "fuse_activation": true, "algorithm": null},
   "tuned": {"route": "padded", "fuse_activation": false, "algorithm": "\
000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\
202122232425262728292a2b2c2d2e2f303132333435363738393a3b3c3d3e3f"}
  }
 }
}
"""


def document(choices, **changes):
    return json.dumps({"format": "fuselt-tuning", "version": 1, "choices": choices} | changes)


def test_a_version_1_file_opens(tmp_path):
    (tmp_path / FILE_NAME).write_text(VERSION_1)
    store = Store(tmp_path)
    assert store.get("a GPU", "tuned") == CHOICE
    assert store.get("a GPU", "default") == Choice()
    assert store.get("a GPU", "unknown") is store.get("another GPU", "tuned") is None
    assert (store.has("a GPU"), store.has("another GPU")) == (True, False)


def test_what_is_written_is_a_version_1_file(tmp_path):
    folder = tmp_path / "not" / "there" / "yet"
    Store(folder).put("a GPU", "default", Choice())
    Store(folder).put("a GPU", "tuned", CHOICE)
    assert json.loads((folder / FILE_NAME).read_text()) == json.loads(VERSION_1)
    assert [path for path in folder.iterdir() if path.is_dir()] == []


def test_reading_creates_nothing(tmp_path):
    store = Store(tmp_path / "folder")
    assert (store.get("section", "key"), store.has("section")) == (None, False)
    assert list(tmp_path.iterdir()) == []


def test_with_no_folder_choices_last_as_long_as_the_store():
    store = Store(None)
    store.put("section", "key", CHOICE)
    assert (store.get("section", "key"), store.has("section")) == (CHOICE, True)
    assert Store(None).get("section", "key") is None


def test_a_store_sees_what_others_write_and_delete(tmp_path):
    reader = Store(tmp_path)
    for choice in (CHOICE, CHOICE._replace(route="skinny"), Choice()):
        Store(tmp_path).put("section", "key", choice)
        assert reader.get("section", "key") == choice
    (tmp_path / FILE_NAME).unlink()
    assert reader.get("section", "key") is None


UNUSABLE = {
    "empty": b"",
    "cut short": VERSION_1[:100].encode(),
    "binary": bytes(range(128, 256)),
    "nested without end": b"[" * 100_000,
    "a list": b"[]",
    "another program's": b'{"version": 1, "choices": {}}',
    "newer": document({"section": {"key": RECORD}}, version=2).encode(),
    "choices of the wrong type": document([]).encode(),
    "a section of the wrong type": document({"section": 3}).encode(),
}


@each("kind", UNUSABLE)
def test_an_unusable_file_costs_one_warning_and_is_left_alone(tmp_path, kind):
    (tmp_path / FILE_NAME).write_bytes(UNUSABLE[kind])
    store = Store(tmp_path)
    with warned(RuntimeWarning) as texts:
        assert store.get("section", "key") is None
        store.put("section", "key", CHOICE)
        store.put("section", "other", Choice())
        assert store.get("section", "key") == CHOICE
    (text,) = texts
    assert str(tmp_path / FILE_NAME) in text
    assert (tmp_path / FILE_NAME).read_bytes() == UNUSABLE[kind]


def test_a_read_only_file_is_read_and_not_replaced(tmp_path):
    path = tmp_path / FILE_NAME
    path.write_text(VERSION_1)
    path.chmod(0o444)
    store = Store(tmp_path)
    assert store.get("a GPU", "tuned") == CHOICE
    with warned(RuntimeWarning) as texts:
        store.put("a GPU", "new", CHOICE)
        store.put("a GPU", "newer", CHOICE)
    assert (len(texts), store.get("a GPU", "new"), path.read_text()) == (1, CHOICE, VERSION_1)


@each("obstacle", ["a file for the folder", "a folder for the file"])
def test_a_place_that_cannot_be_written_costs_one_warning(tmp_path, obstacle):
    folder = tmp_path / "folder"
    if obstacle == "a file for the folder":
        folder.touch()
    else:
        (folder / FILE_NAME).mkdir(parents=True)
    store = Store(folder)
    with warned(RuntimeWarning) as texts:
        assert store.get("section", "key") is None
        store.put("section", "key", CHOICE)
        store.put("section", "other", CHOICE)
    assert (len(texts), store.get("section", "key")) == (1, CHOICE)


@each(
    "record",
    [
        None,
        "text",
        [],
        {},
        RECORD | {"route": "scenic"},
        RECORD | {"route": ["padded"]},
        RECORD | {"fuse_activation": "yes"},
        RECORD | {"algorithm": "not hex"},
        RECORD | {"algorithm": "00" * 63},
        RECORD | {"algorithm": 66},
    ],
)
def test_a_damaged_record_is_no_choice_and_spoils_no_other(tmp_path, record):
    (tmp_path / FILE_NAME).write_text(document({"section": {"bad": record, "good": RECORD}}))
    store = Store(tmp_path)
    assert store.get("section", "bad") is None
    store.put("section", "bad", CHOICE)
    assert [Store(tmp_path).get("section", key) for key in ("bad", "good")] == [
        CHOICE,
        Choice("skinny"),
    ]


def keys_in(folder):
    return set(json.loads((folder / FILE_NAME).read_text())["choices"]["section"])


def test_threads_lose_nothing(tmp_path):
    stores = [Store(tmp_path), Store(tmp_path)]

    def work(index):
        for number in range(10):
            stores[index % 2].put("section", f"{index}-{number}", CHOICE)
            assert stores[1 - index % 2].get("section", f"{index}-{number}") == CHOICE

    run_threads(6, work)
    assert len(keys_in(tmp_path)) == 60


def test_processes_lose_nothing_and_never_see_half_a_file(tmp_path):
    count, folder = 3, tmp_path / "cache"

    def work(index):
        code = f"""
            import pathlib, time
            from fuselt._planning.builder import Choice
            from fuselt._tuning.store import Store

            root = pathlib.Path({str(tmp_path)!r})
            (root / "ready-{index}").touch()
            while len(list(root.glob("ready-*"))) < {count}:
                time.sleep(0.005)
            store = Store(root / "cache")
            for number in range(40):
                store.put("section", f"{index}-{{number}}", Choice("padded"))
                assert store.get("section", f"{index}-{{number}}") == Choice("padded")
        """
        return run_python(code).stderr

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(work, range(count))) == [""] * count
    assert keys_in(folder) == {f"{i}-{number}" for i in range(count) for number in range(40)}
