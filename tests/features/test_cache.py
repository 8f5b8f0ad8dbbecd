"""The array store, and the size-limited feature cache that is built on it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diskcache
import numpy as np
import pytest

from emocnn.errors import UsageError
from emocnn.features.cache import ArrayStore, FeatureCache, get_cache_directory

ENTRY_BYTES = 100_000
ENTRY = {"values": np.arange(ENTRY_BYTES // 4, dtype=np.float32)}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """The directory of an empty feature cache with a limit of 50 entries."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMOCNN_CACHE_GB", str(50.5 * ENTRY_BYTES / 1e9))
    return get_cache_directory() / "features"


def put_entries(keys):
    with FeatureCache() as cache:
        for key in keys:
            cache.put(str(key), ENTRY)


def get_cached_keys(keys):
    with ArrayStore(get_cache_directory() / "features") as store:
        return [key for key in keys if store.get(str(key))]


def test_entries_persist_and_are_private(directory):
    put_entries(["\udcff.wav"])
    with FeatureCache() as cache:
        assert np.array_equal(cache.get("\udcff.wav")["values"], ENTRY["values"])
        assert cache.get("missing") is None
    assert os.name != "posix" or directory.stat().st_mode & 0o077 == 0


def test_least_recently_used_entries_are_evicted():
    put_entries(range(40))
    with FeatureCache() as cache:
        assert cache.get("0")
    put_entries(range(40, 60))
    cached = get_cached_keys(range(60))
    assert len(cached) <= 50 and {0, *range(40, 60)} <= set(cached) and 1 not in cached


def test_corpus_larger_than_the_cache_keeps_its_first_entries():
    put_entries(range(80))
    assert get_cached_keys(range(80)) == list(range(50))


def test_limit_of_zero_disables_the_cache_and_keeps_its_entries(monkeypatch):
    put_entries([0])
    monkeypatch.setenv("EMOCNN_CACHE_GB", "0")
    put_entries([1])
    assert FeatureCache().get("0") is None
    assert get_cached_keys([0, 1]) == [0]


def test_invalid_limit_is_a_usage_error(monkeypatch):
    monkeypatch.setenv("EMOCNN_CACHE_GB", "ten")
    with pytest.raises(UsageError, match=r"EMOCNN_CACHE_GB must be a number.*'ten'"):
        FeatureCache()


@pytest.mark.parametrize("pattern", ["*.val", "cache.db"])
def test_corrupt_file_is_a_miss_and_is_replaced(directory, pattern):
    put_entries([0])
    (path,) = directory.rglob(pattern)
    with path.open("r+b") as file:
        file.write(b"x" * 1000)
    assert get_cached_keys([0]) == []
    put_entries([0])
    assert get_cached_keys([0]) == [0]


def test_pickled_entry_is_not_loaded(directory, monkeypatch):
    put_entries([0])
    with diskcache.Cache(directory) as database:
        database[next(iter(database))] = ENTRY
    monkeypatch.delattr("pickle.load")
    assert get_cached_keys([0]) == []


def test_unwritable_directory_is_an_error_only_for_the_array_store(directory):
    directory.parent.write_text("a file in place of the directory")
    put_entries([0])
    assert FeatureCache().get("0") is None
    with pytest.raises(OSError, match="features"):
        ArrayStore(directory).put("0", ENTRY)


@pytest.mark.skipif(os.name != "posix", reason="needs to delete open files")
def test_cache_can_be_deleted_while_in_use(directory):
    with FeatureCache() as cache:
        cache.put("0", ENTRY)
        shutil.rmtree(directory.parent)
        cache.put("1", ENTRY)
        assert cache.get("0") is None


def test_threads_share_a_store():
    with ArrayStore(Path("store")) as store, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(str(key), ENTRY), range(20)))
        assert all(pool.map(lambda key: store.get(str(key)), range(20)))


def test_entry_survives_an_exit_without_close_until_delete():
    script = (
        "import os, pathlib, numpy; from emocnn.features.cache import ArrayStore;"
        "ArrayStore(pathlib.Path('store')).put('key', {'values': numpy.ones(3)}); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    store = ArrayStore(Path("store"))
    assert store.get("key")["values"].tolist() == [1, 1, 1]
    store.delete()
    assert not Path("store").exists()
