"""Downloading an encoder from a mock Hugging Face hub on the loopback interface."""

import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save_file

from emocnn.callbacks import NULL_OBSERVER, CollectingObserver
from emocnn.errors import CheckpointError, EncoderUnavailableError, OfflineError
from emocnn.features.huggingface import fetch_file
from emocnn.features.whisper_weights import (
    WHISPER_VARIANTS,
    EncoderWeights,
    fetch_published_weights,
)
from tests.helpers import SAMPLE_PATH, parse_json_lines, run_cli

VARIANT = WHISPER_VARIANTS["whisper-base"]
REPOSITORY, REVISION = VARIANT.model.repository, VARIANT.model.revision
CONTENT = np.random.default_rng(0).bytes(25_000_000)


class HubHandler(BaseHTTPRequestHandler):
    """Serves ``server.hub.content``, ignoring Range. Each listed fault occurs once."""

    def do_HEAD(self):
        hub, length = self.server.hub, len(self.server.hub.content)
        if not self.path.endswith("model.safetensors"):
            hub.requests.append(self.path)
            return self.send_error(404)
        hub.requests.append(self.command)
        fault = hub.faults[self.command].pop(0) if hub.faults.get(self.command) else None
        if fault == "reset":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            fault = 401
        if isinstance(fault, int):
            return self.send_error(fault)
        body = {"oversized": hub.content * 3, "truncated": hub.content[: length // 2]}
        self.send_response(200)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", "a" * 64)
        self.send_header("Content-Length", str(length * (3 if fault == "oversized" else 1)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.get(fault, hub.content))
        return None

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.handle_error = lambda *_: None  # The client may disconnect first.
    endpoint = f"http://127.0.0.1:{server.server_port}"
    environment = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub")}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    server.hub = SimpleNamespace(
        content=CONTENT, requests=[], faults={}, token=None, environment=environment, server=server
    )
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub" / "hub"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server.hub
    server.shutdown()


@pytest.fixture(scope="module")
def base_weights(whisper_model):
    return Path(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))


def fetch_weights_file(observer=NULL_OBSERVER):
    return fetch_file(REPOSITORY, "model.safetensors", REVISION, observer)


def test_download_is_logged_tracked_and_cached(hub):
    class ProgressObserver(CollectingObserver):
        def track(self, items, task, total):
            assert "GET" not in hub.requests and total == 25
            return (steps.append(item) or item for item in items)

    steps, observer = [], ProgressObserver(NULL_OBSERVER)
    assert fetch_weights_file(observer).read_bytes() == CONTENT
    assert observer.messages == [f"Downloading 25 MB of {REPOSITORY}, once"]
    assert steps == list(range(25))
    hub.requests.clear()
    assert fetch_weights_file().is_file() and not hub.requests


@pytest.mark.parametrize(
    "faults",
    [
        {"HEAD": [429, 429]},
        {"GET": [429]},
        {"HEAD": ["reset", "reset"]},
        {"GET": ["reset"]},
        {"GET": ["truncated"]},
    ],
    ids=str,
)
def test_transient_failure_is_retried(hub, faults):
    hub.faults = faults
    assert fetch_weights_file().read_bytes() == CONTENT
    assert not any(faults.values())


def test_token_is_sent(hub, monkeypatch):
    hub.token = "secret"
    with pytest.raises(EncoderUnavailableError, match="401") as raised:
        fetch_weights_file()
    assert not isinstance(raised.value, OfflineError)
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert fetch_weights_file().read_bytes() == CONTENT


def test_oversized_response_is_aborted(hub):
    hub.faults = {"GET": ["oversized"]}
    with pytest.raises(EncoderUnavailableError, match="exceeds its declared size of 25,000,000"):
        fetch_weights_file()


def test_unwritable_cache_is_not_reported_as_a_network_error(hub):
    Path("hub").touch()
    with pytest.raises(EncoderUnavailableError, match="set HF_HOME to a writable directory"):
        fetch_weights_file()


def test_corrupt_download_is_rejected(hub):
    bias = np.ones(VARIANT.model.width, np.float32)
    tensors = {f"model.encoder.layers.{i}.fc2.bias": bias for i in range(VARIANT.block_count)}
    save_file(tensors, path := Path("intact.safetensors"))
    variant = replace(VARIANT, digest=EncoderWeights(VARIANT, path).digest)
    hub.content = bytearray(path.read_bytes())
    hub.content[-3000] ^= 1
    with pytest.raises(CheckpointError, match="is corrupt: its digest"):
        fetch_published_weights(variant, NULL_OBSERVER)


def test_first_prediction_downloads_once_and_writes_only_caches(base_weights, hub, whisper_model):
    hub.content, hub.environment["ORT_DISABLE_TELEMETRY"] = base_weights.read_bytes(), ""
    first = run_cli("predict", SAMPLE_PATH, "--format", "jsonl", env=hub.environment)
    assert "Downloading 290 MB" in first.stderr and len(first.stderr.splitlines()) == 2
    assert hub.requests.count("GET") == 1 and set(hub.requests) == {"HEAD", "GET"}
    expected = whisper_model.predict(SAMPLE_PATH)[0].probabilities
    assert parse_json_lines(first.stdout)[0]["probabilities"] == pytest.approx(expected, abs=1e-5)
    hub.requests.clear()
    assert (
        run_cli("predict", SAMPLE_PATH, "--format", "jsonl", env=hub.environment).stdout
        == first.stdout
    )
    assert not hub.requests
    assert {path.name for path in Path().iterdir()} == {"hub", ".cache"}
    assert [path.name for path in Path(".cache").iterdir()] == ["emocnn"]


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "there is no network"])
def test_default_falls_back_to_is09_offline(hub, cause):
    hub.server.shutdown()
    hub.server.server_close()
    hub.environment["HF_HUB_OFFLINE"] = str(int(cause == "HF_HUB_OFFLINE"))
    process = run_cli("predict", SAMPLE_PATH, "--format", "jsonl", env=hub.environment)
    assert process.returncode == 0 and cause in process.stderr
    assert parse_json_lines(process.stdout)[0]["model"] == "built-in is09"
    explicit = run_cli("predict", SAMPLE_PATH, "--model", "whisper", env=hub.environment)
    assert (explicit.returncode, explicit.stdout) == (1, "")


def test_default_does_not_fall_back_on_http_401(hub):
    hub.token = "secret"
    process = run_cli("predict", SAMPLE_PATH, env=hub.environment)
    assert (process.returncode, process.stdout) == (1, "") and "401" in process.stderr
