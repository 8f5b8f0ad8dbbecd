"""The HTML review page, including rendering and audio playback in a browser."""

import base64
import io
import json
import os
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from emocnn import Prediction
from emocnn.cli.app import app
from emocnn.data.output_paths import detect_output_kind
from emocnn.inference.ranking import Ranking
from emocnn.reports.review import ReviewConfig, write_page, write_review
from tests.helpers import (
    SAMPLE_PATH,
    SAMPLE_RATE,
    compute_peak_correlation,
    parse_json_lines,
    read_audio,
    run_cli,
    synthesize_voice,
    write_audio,
)

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
MARKUP = '<img src=x onerror="document.title=1"></q>&amp;'
PREDICT_COMMAND = ["predict", "--model", "is09", "--format", "jsonl", "--report", "review.html"]


def invoke_predict(*arguments):
    return CliRunner().invoke(app, [*PREDICT_COMMAND, *arguments], catch_exceptions=False)


def read_embedded_audio(path):
    payloads = re.findall(r'src="data:audio/mpeg;base64,([^"]+)"', Path(path).read_text("utf-8"))
    return [soundfile.read(io.BytesIO(base64.b64decode(payload)))[0] for payload in payloads]


@pytest.fixture(scope="module")
def review(tmp_path_factory):
    """The page for two segmented recordings and an empty file, and its top three predictions."""
    directory = tmp_path_factory.mktemp("review")
    segments = [
        {"start": start, "end": start + 2, "speaker": speaker, "text": MARKUP}
        for start, speaker in [(2, "Ann"), (7, MARKUP), (12, "Ann")]
    ]
    for name, seeds in {"a": range(3), "b": range(3, 6)}.items():
        clips = [synthesize_voice(0.9 + 0.1 * seed, seed) for seed in seeds]
        padded = [np.pad(clip, (2 * SAMPLE_RATE, 3 * SAMPLE_RATE - len(clip))) for clip in clips]
        write_audio(directory / f"{name}.wav", np.concatenate(padded))
        (directory / f"{name}.json").write_text(json.dumps({"segments": segments}))
    (directory / "broken.wav").touch()
    with chdir(directory):
        result = invoke_predict(
            ".", "--segments", ".", "--top", "3", "--by", "anger", "--threshold", "0"
        )
    assert result.exit_code == 1 and "Wrote review.html, which contains audio" in result.stderr
    return directory / "review.html", parse_json_lines(result.stdout)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, args=CHROMIUM_OFFLINE_FLAGS, chromium_sandbox=not is_root
        )


@pytest.fixture
def page(browser):
    with browser.new_page(offline=True, viewport={"width": 400, "height": 800}) as page:
        yield page


def test_browser_renders_the_page_offline_and_plays_audio(review, page):
    (path, top_rows), urls = review, []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(path.as_uri())
    assert "contains audio" in page.inner_text(".notice")
    assert page.locator(".moments q").all_inner_texts() == [MARKUP] * 3
    assert page.title() == "emocnn review" and not page.locator("img").count()
    expected_values = [f"{row['probabilities']['anger']:.0%}" for row in top_rows]
    assert page.locator(".moments .value").all_inner_texts() == expected_values
    assert page.locator("#ranking a").first.inner_text() == top_rows[0]["file"]
    assert page.locator(".lane").count() == 4 and "broken.wav" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    page.click(".lane a[href='#m1']")
    player = page.locator(":target audio")
    player.click(position={"x": 22, "y": 16})  # The play button.
    duration_seconds = player.evaluate("""audio => new Promise((resolve, reject) => {
        audio.ontimeupdate = () => audio.currentTime > 0.3 && resolve(audio.duration);
        setTimeout(() => reject("playback timed out"), 20000);
    })""")
    expected_seconds = min(top_rows[0]["end"] + 1.5, 15) - top_rows[0]["start"] + 1.5
    assert duration_seconds == pytest.approx(expected_seconds, abs=0.2)
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]


def make_utterance(file, speaker, anger, seconds, start=0):
    probabilities = {"anger": anger, "neutral": 1 - anger}
    label, end = max(probabilities, key=probabilities.get), start + seconds
    return Prediction(file, "ok", label, probabilities, start=start, end=end, speaker=speaker)


def test_browser_sorts_the_speaker_rows_by_every_column(page):
    utterances = [
        make_utterance("call10.wav", "a", 0.09, 600),
        make_utterance("call10.wav", "b", 0.9, 1),
        make_utterance("call10.wav", "b", 0.1, 9, start=1),
        make_utterance("call9.wav", "c", 0.6, 35),
        make_utterance("call9.wav", "c", 0.6, 35, start=35),
    ]
    write_review(utterances, "review.html", by="anger")
    page.goto(Path("review.html").resolve().as_uri())

    def get_speaker_order():
        return "".join(page.locator("#ranking td:nth-child(2)").all_inner_texts())

    # Text starts in ascending order, and numbers in descending order.
    expected_orders = {"Speaker": "abc", "Talk time": "acb", "Highest": "bca", "Mean": "cba"}
    expected_orders |= {"Moments": "cba", "anger": "cba", "neutral": "abc"}
    assert page.locator("#ranking th").all_inner_texts() == ["Recording", *expected_orders]
    assert get_speaker_order() == "bca"
    for column, expected in expected_orders.items():
        button = page.get_by_role("button", name=column, exact=True)
        button.click()
        assert get_speaker_order() == expected, column
        button.press("Enter")
        assert get_speaker_order() == expected[::-1], column
    page.get_by_role("button", name="Recording").click()
    assert page.locator("#ranking a").all_inner_texts() == ["call9.wav", "call10.wav", "call10.wav"]
    assert page.locator("[aria-sort]").all_inner_texts() == ["Recording"]


def test_browser_lists_only_moments_above_the_threshold(page):
    def get_moment_values(**options):
        utterances = [
            make_utterance("a.wav", None, x, 1, start) for start, x in enumerate([0.08, 0.3])
        ]
        write_review(utterances, "review.html", by="anger", **options)
        page.goto(Path("review.html").resolve().as_uri())
        return page.locator(".moments .value").all_inner_texts()

    assert get_moment_values(threshold=0.2) == ["30%"] and not page.locator("#no-moments").count()
    assert get_moment_values() == []
    assert "No moment of anger reaches 50%. The highest is 30%" in page.inner_text("#no-moments")
    assert page.locator("#ranking tbody tr").count() == 1 and "--diarize" in page.inner_text("body")


def test_embedded_audio_matches_each_segment(review):
    path, top_rows = review
    assert detect_output_kind(path) == "review"
    for row, embedded in zip(top_rows, read_embedded_audio(path), strict=True):
        start, end = (round(row[key] * SAMPLE_RATE) for key in ("start", "end"))
        expected = read_audio(path.parent / row["file"])[start:end]
        assert compute_peak_correlation(expected, embedded) > 0.9


@pytest.mark.parametrize(
    "arguments", [[SAMPLE_PATH, "--no-report-audio"], ["-"]], ids=["flag", "pipe"]
)
def test_page_without_audio_has_no_audio_notice(arguments):
    process = run_cli(
        *PREDICT_COMMAND, *arguments, "--threshold", "0", stdin=SAMPLE_PATH.read_bytes()
    )
    page = Path("review.html").read_text("utf-8")
    assert process.returncode == 0 and "Top moments" in page
    assert "base64" not in page and "contains audio" not in page + process.stderr


def test_page_lists_the_errors_when_every_input_fails():
    write_audio(Path("silent.wav"), np.zeros(SAMPLE_RATE))
    assert invoke_predict("silent.wav", "missing.wav").exit_code == 1
    page = Path("review.html").read_text("utf-8")
    assert "no speech found" in page and "the file does not exist" in page


def test_page_for_ten_hours_is_under_one_megabyte():
    file = str(write_audio(Path("long.wav"), np.tile(read_audio(), 40)))
    template = Prediction(file, "ok", "x", model="m")
    predictions = [
        replace(
            template,
            probabilities={"x": 1 - index / 1e5, "y": index / 1e5},
            start=4 * index,
            end=4 * index + 3.5,
            speaker="AB"[index % 2],
        )
        for index in range(9000)
    ]
    config = ReviewConfig(Ranking("x", ("x",)), durations={file: 36_000})
    write_page(predictions, Path("review.html"), config)
    assert len(read_embedded_audio("review.html")) == 20
    assert Path("review.html").stat().st_size < 1_000_000
