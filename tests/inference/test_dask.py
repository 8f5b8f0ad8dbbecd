"""The manual's Dask example, on a cluster of two local processes."""

import re
import shutil
from pathlib import Path

from dask.distributed import Client, LocalCluster

from tests.helpers import ROOT, SAMPLE_PATH


def test_dask_example_loads_the_model_once_per_worker(whisper_model, toy_corpus):
    def record_load_calls():
        from emocnn.inference import model

        def wrap_function(name, function):
            return lambda *arguments: model.load_calls.append(name) or function(*arguments)

        model.load_calls = []
        for name in ("read_checkpoint", "Backend"):  # The two expensive steps of loading.
            setattr(model, name, wrap_function(name, getattr(model, name)))

    def get_load_calls():
        from emocnn.inference import model

        return model.load_calls

    page = (ROOT / "docs/python.md").read_text("utf-8")
    (example,) = (s for s in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if "dask" in s)
    exec(example, namespace := {"__name__": "__main__"})
    paths = [*sorted(toy_corpus.glob("*.wav"))[:10], "missing.wav", shutil.copy(SAMPLE_PATH, ".")]
    files = [str(Path(path).absolute()) for path in paths]
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        client.run(record_load_calls)
        results = namespace["predict_archive"](client, files, 2)
        assert list(client.run(get_load_calls).values()) == [["read_checkpoint", "Backend"]] * 2
    assert results == whisper_model.predict(files)
    assert [result.status for result in results[-2:]] == ["error", "ok"]
