"""report.html and the tables beside it, for a corpus whose ids and labels contain markup and formulas."""

import html
import os
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from helpers.in_process import run_in_process
from helpers.recipe import prepare_options, read_rows, read_tsv, write_rows

MARKUP = "<img src=x onerror=document.title='ran'><script>document.title='ran'</script>"
LABELS = {"mild": "<b>mild</b>", "moderate": "=1+1 $\\frac{$", "severe": "重い & </table>"}


@pytest.fixture(scope="module")
def exp(sheet, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    rows = [
        row | {"id": row["speaker"] + MARKUP, "level": LABELS[row["level"]], "gender": f"<i>{row['gender']}"}
        for row in read_rows(sheet)
    ]
    rows[0]["path"] = rows[-1]["path"] = "missing.wav"
    rows[-1]["speaker"] = rows[0]["speaker"]
    arguments = prepare_options(directory, write_rows(directory / "s.csv", rows), target="level")
    run_in_process("run.sh", *arguments, cwd=directory, draw_figures=True)
    return directory / "exp"


def test_write_report_embeds_every_figure_and_saves_it_as_svg_and_pdf(exp, trained):
    regression_figures = {"predicted_against_true", "roc", "risk_calibration", "decision_curve"}
    for directory, extra_names in ((exp, set()), (trained, regression_figures)):
        page = (directory / "report.html").read_text()
        names = {"systems", "confusion", "calibration", "confounds", "training", "timelines"} | extra_names
        expected_files = {f"{name}.{extension}" for name in names for extension in ("svg", "pdf")}
        assert {path.name for path in (directory / "figures").iterdir()} == expected_files
        assert re.findall(r'<[^>]* (?:src|href)="([^#].{4})', page) == ["data:"] * len(names)
        assert "./run.sh <code>--corpus</code> sheet" in page
        assert "numpy " in page


def test_tables_list_excluded_recordings_and_escape_formulas(exp):
    excluded_sets = [row["set"] for row in read_tsv(exp / "excluded.tsv") if "missing" in row["reason"]]
    assert sorted(excluded_sets) == ["test", "train"]
    rows = read_tsv(exp / "predictions.tsv")
    assert len(rows) == 12
    assert sum("missing" in row["status"] and not row["prediction"] for row in rows) == 1
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    card = MarkdownIt().render((exp / "model/MODEL_CARD.md").read_text())
    assert "<b>" not in card
    assert all(label in html.unescape(card) for label in LABELS.values())


def test_report_and_model_card_do_not_count_excluded_recordings_as_training_data(exp, sheet):
    expected = sum(row["split"] == "train" for row in read_rows(sheet)) - 1
    page = (exp / "report.html").read_text()
    assert f"trained on {expected} recordings of {expected} speakers" in page
    assert f"analysed: train</td><td>{expected}</td><td>{expected}</td>" in page
    assert f"trained on {expected} recordings of {expected} speakers" in (exp / "model/MODEL_CARD.md").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
def test_browser_renders_markup_as_text_and_loads_every_figure(exp, tmp_path):
    # The Content-Security-Policy would block the probe too. Removing it tests the escaping alone.
    page = re.sub('<meta http-equiv="Content-Security-Policy"[^>]*>', "", (exp / "report.html").read_text())
    probe = "document.body.dataset.probe = [document.title, [...document.images].every(i => i.naturalWidth > 50)]"
    (tmp_path / "page.html").write_text(page.replace("<body>", f'<body onload="{probe}">'))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    browser = [shutil.which("chromium"), *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    document = subprocess.run(browser, capture_output=True, text=True, timeout=120, check=True).stdout
    assert 'data-probe="voxmood: level,true"' in document
    assert not re.search("<(script|b|i)>", document)
    assert all(text in html.unescape(document) for text in (MARKUP, *LABELS.values()))
    assert document.index('id="verdict"') < document.index("<h2>")
