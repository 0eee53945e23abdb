"""The tuning file."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.skinny import Skinny
from fuselt._tuning.store import FILE_NAME, VERSION, Store
from support import each, run_python, run_threads
from support.planning import SKINNY
from support.planning_gpu import warned

pytestmark = pytest.mark.filterwarnings("error")

CHOICE = {"cublaslt": LibraryConfig(True, False, False, bytes(range(64)).hex())}
RECORD_1 = {"route": "skinny", "fuse_activation": True, "algorithm": None}

# Users have files like these two, so no later release may stop reading them.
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
VERSION_2 = """{
 "format": "fuselt-tuning",
 "version": 2,
 "choices": {
  "a GPU": {
   "default": {},
   "tuned": {"cublaslt": {
    "is_padded": true, "may_interleave": false, "fuses_activation": false, "algorithm": "\
000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\
202122232425262728292a2b2c2d2e2f303132333435363738393a3b3c3d3e3f"}}
  }
 }
}
"""
in_both_versions = pytest.mark.parametrize("text", [VERSION_1, VERSION_2], ids=["1", "2"])


def document(choices, version=VERSION):
    return json.dumps({"format": "fuselt-tuning", "version": version, "choices": choices})


def records_in(folder):
    return json.loads((folder / FILE_NAME).read_text())["choices"]["section"]


@in_both_versions
def test_a_file_opens_and_is_not_changed_by_reading(tmp_path, text):
    (tmp_path / FILE_NAME).write_text(text)
    store = Store(tmp_path)
    assert store.get("a GPU", "tuned") == CHOICE
    assert store.get("a GPU", "default") == {}
    assert store.get("a GPU", "unknown") is store.get("another GPU", "tuned") is None
    assert (bool(store.keys("a GPU")), store.keys("another GPU")) == (True, [])
    assert (tmp_path / FILE_NAME).read_text() == text


def test_what_is_written_is_a_version_2_file(tmp_path):
    folder = tmp_path / "not" / "there" / "yet"
    Store(folder).put("a GPU", "default", {})
    Store(folder).put("a GPU", "tuned", CHOICE)
    assert json.loads((folder / FILE_NAME).read_text()) == json.loads(VERSION_2)
    assert [path for path in folder.iterdir() if path.is_dir()] == []


def test_writing_to_a_version_1_file_upgrades_it_and_keeps_its_choices(tmp_path):
    (tmp_path / FILE_NAME).write_text(VERSION_1)
    Store(tmp_path).put("another GPU", "new", SKINNY)
    expected = json.loads(VERSION_2)
    expected["choices"]["another GPU"] = {"new": {"skinny": None}}
    assert json.loads((tmp_path / FILE_NAME).read_text()) == expected


def test_a_choice_keeps_the_order_of_its_backends(tmp_path):
    """The planner starts at the first."""
    choice = {"skinny": Skinny.Config("gemv"), **CHOICE}
    Store(tmp_path).put("section", "key", choice)
    assert list(Store(tmp_path).get("section", "key").items()) == list(choice.items())


def test_a_field_that_a_record_lacks_has_its_default(tmp_path):
    record = {"cublaslt": {"is_padded": True}}
    (tmp_path / FILE_NAME).write_text(document({"section": {"key": record}}))
    assert Store(tmp_path).get("section", "key") == {"cublaslt": LibraryConfig(is_padded=True)}


def test_reading_creates_nothing(tmp_path):
    store = Store(tmp_path / "folder")
    assert (store.get("section", "key"), store.keys("section")) == (None, [])
    assert list(tmp_path.iterdir()) == []


def test_with_no_folder_choices_last_as_long_as_the_store():
    store = Store(None)
    store.put("section", "key", CHOICE)
    assert (store.get("section", "key"), store.keys("section")) == (CHOICE, ["key"])
    assert Store(None).get("section", "key") is None


def test_a_store_sees_what_others_write_and_delete(tmp_path):
    reader = Store(tmp_path)
    for choice in (CHOICE, SKINNY | CHOICE, {}):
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
    "of a later version": document({"section": {"key": SKINNY}}, VERSION + 1).encode(),
    "choices of the wrong type": document([]).encode(),
    "a section of the wrong type": document({"section": 3}).encode(),
    "a section of the wrong type in version 1": document({"section": 3}, 1).encode(),
}


@each("kind", UNUSABLE)
def test_an_unusable_file_costs_one_warning_and_is_left_alone(tmp_path, kind):
    (tmp_path / FILE_NAME).write_bytes(UNUSABLE[kind])
    store = Store(tmp_path)
    with warned(RuntimeWarning) as texts:
        assert store.get("section", "key") is None
        store.put("section", "key", CHOICE)
        store.put("section", "other", {})
        assert store.get("section", "key") == CHOICE
    (text,) = texts
    assert str(tmp_path / FILE_NAME) in text
    assert (tmp_path / FILE_NAME).read_bytes() == UNUSABLE[kind]


def test_a_file_that_a_later_release_has_since_upgraded_is_left_alone(tmp_path):
    store, later = Store(tmp_path), document({"section": {}}, VERSION + 1)
    store.put("section", "key", CHOICE)
    (tmp_path / FILE_NAME).write_text(later)
    with pytest.warns(RuntimeWarning, match=f"version {VERSION + 1} .* upgrade fuselt"):
        store.put("section", "other", CHOICE)
    assert (tmp_path / FILE_NAME).read_text() == later


@in_both_versions
def test_a_read_only_file_is_read_and_not_replaced(tmp_path, text):
    path = tmp_path / FILE_NAME
    path.write_text(text)
    path.chmod(0o444)
    store = Store(tmp_path)
    assert store.get("a GPU", "tuned") == CHOICE
    with warned(RuntimeWarning) as texts:
        store.put("a GPU", "new", CHOICE)
        store.put("a GPU", "newer", CHOICE)
    assert (len(texts), store.get("a GPU", "new"), path.read_text()) == (1, CHOICE, text)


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
        RECORD_1,
        {"unknown": None},
        {"unknown": {"tile": 64}, "cublaslt": {}},
        {"cublaslt": {"unknown": 1}},
        {"reference": {"unknown": 1}},
        {"cublaslt": []},
        {"cublaslt": "padded"},
        {"cublaslt": {"is_padded": 1}},
        {"cublaslt": {"fuses_activation": "yes"}},
        {"cublaslt": {"fuses_activation": None}},
        {"cublaslt": {"algorithm": "not hex"}},
        {"cublaslt": {"algorithm": "zz" * 64}},
        {"cublaslt": {"algorithm": "00" * 63}},
        {"cublaslt": {"algorithm": "00" * 65}},
        {"cublaslt": {"algorithm": ""}},
        {"cublaslt": {"algorithm": 66}},
        {"skinny": {"kernel": 3}},
    ],
)
def test_an_unknown_or_damaged_record_is_ignored_and_kept_until_it_is_replaced(tmp_path, record):
    (tmp_path / FILE_NAME).write_text(document({"section": {"bad": record, "good": SKINNY}}))
    store = Store(tmp_path)
    assert store.get("section", "bad") is None
    store.put("section", "new", {})
    assert records_in(tmp_path) == {"bad": record, "good": SKINNY, "new": {}}
    store.put("section", "bad", CHOICE)
    assert [Store(tmp_path).get("section", key) for key in ("bad", "good")] == [CHOICE, SKINNY]


@each(
    "record",
    [
        None,
        "text",
        [],
        {},  # this and the next would be sound in version 2
        SKINNY,
        RECORD_1 | {"route": "scenic"},
        RECORD_1 | {"route": ["padded"]},
        RECORD_1 | {"fuse_activation": "yes"},
        RECORD_1 | {"route": None, "fuse_activation": 1},
        RECORD_1 | {"algorithm": "not hex"},
        RECORD_1 | {"algorithm": "00" * 63},
        RECORD_1 | {"algorithm": ""},
        RECORD_1 | {"algorithm": 66},
    ],
)
def test_a_damaged_version_1_record_is_ignored_and_kept_through_the_upgrade(tmp_path, record):
    (tmp_path / FILE_NAME).write_text(document({"section": {"bad": record, "good": RECORD_1}}, 1))
    store = Store(tmp_path)
    assert store.get("section", "bad") is None
    store.put("section", "new", {})
    assert store.get("section", "bad") is None
    assert records_in(tmp_path)["bad"] == {"damaged in version 1": record}
    store.put("section", "bad", CHOICE)
    good = SKINNY | {"cublaslt": LibraryConfig(may_interleave=False)}
    assert [Store(tmp_path).get("section", key) for key in ("bad", "good")] == [CHOICE, good]


def test_threads_lose_nothing(tmp_path):
    stores = [Store(tmp_path), Store(tmp_path)]

    def work(index):
        for number in range(10):
            stores[index % 2].put("section", f"{index}-{number}", CHOICE)
            assert stores[1 - index % 2].get("section", f"{index}-{number}") == CHOICE

    run_threads(6, work)
    assert len(records_in(tmp_path)) == 60


def test_processes_lose_nothing_and_never_see_half_a_file(tmp_path):
    count, folder = 3, tmp_path / "cache"

    def work(index):
        code = f"""
            import pathlib, time
            from fuselt._backends.cublas.config import LibraryConfig
            from fuselt._tuning.store import Store

            root = pathlib.Path({str(tmp_path)!r})
            (root / "ready-{index}").touch()
            while len(list(root.glob("ready-*"))) < {count}:
                time.sleep(0.005)
            store, padded = Store(root / "cache"), dict(cublaslt=LibraryConfig(is_padded=True))
            for number in range(40):
                store.put("section", f"{index}-{{number}}", padded)
                assert store.get("section", f"{index}-{{number}}") == padded
        """
        return run_python(code).stderr

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(work, range(count))) == [""] * count
    assert set(records_in(folder)) == {
        f"{i}-{number}" for i in range(count) for number in range(40)
    }
