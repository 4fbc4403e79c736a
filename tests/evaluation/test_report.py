import json
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import areno
from areno.evaluation.report import chart
from tests import tiny
from tests.cli.shell import areno as shell

MARKUP = '</dd><script src="x.js"></script><b>bold</b> &amp; {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def after(self, label, count=1):
        return self.texts[self.texts.index(label) + 1 :][:count]

    def lines(self):
        return [attributes["points"].split() for tag, attributes in self.tags if tag == "polyline"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    tiny.write_jsonl(folder / "eval.jsonl", [{"prompt": MARKUP, "response": "<i>red</i>"}])
    return areno.train(tiny.recipe(folder, train={"samples": 1}))


def test_a_run_writes_its_figures_and_keeps_row_text_as_text(run):
    page, losses = Page(run / "report.html"), tiny.metrics(run, "eval_loss")
    assert page.after("Eval loss") == [f"{losses[0]:.4g} → {losses[-1]:.4g}"]
    assert page.after("Prompt", 3) == [MARKUP, "In the data", "<i>red</i>"]
    assert page.after("Training")[0].startswith("24 rows")
    assert page.after("loss head") == ["1"]
    assert [len(line) for line in page.lines()[:3]] == [4, 2, 4]  # loss, eval loss, throughput
    assert not any(tag in ("script", "b", "i") or {"src", "href"} & set(attributes) for tag, attributes in page.tags)


def test_runs_are_compared_even_if_one_was_killed(run, tmp_path):
    killed = shutil.copytree(run, tmp_path / "killed", ignore=shutil.ignore_patterns("final", "samples.json"))
    record = json.loads((run / "run.json").read_text()) | {"status": "running", "steps": 9000}
    record["recipe"]["train"]["lr"] = 0.5
    (killed / "run.json").write_text(json.dumps(record))
    lines = [{"step": step, "loss": 1 / step} for step in range(1, 5001)] + [{"step": 5001, "loss": None}]
    (killed / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 50')

    assert shell("report", run, killed, "--to", tmp_path / "both.html").status == 0
    page = Page(tmp_path / "both.html")
    assert page.after("Status", 2) == ["finished, 4 of 4 steps", "running, 5,000 of 9,000 steps"]
    assert page.after("Where the recipes differ", 6) == ["run", "killed", "train.lr", "0.01", "0.5", "Curves"]
    assert [len(line) for line in page.lines()[:2]] == [4, chart.MOST_POINTS]


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5))
def test_a_point_lies_at_its_value_on_the_axis(values):
    drawn = chart.plot("", [list(enumerate(values, 1))])
    (bottom, low), (top, high) = (
        (y, float(label.replace("k", "e3"))) for y, label in drawn.y_ticks[:: len(drawn.y_ticks) - 1]
    )
    for (_, y), value in zip(drawn.lines[0], values, strict=True):
        assert chart.TOP <= y <= chart.BOTTOM
        assert y == pytest.approx(bottom + (top - bottom) * (value - low) / (high - low), abs=0.5)


def test_the_page_opens_with_the_best_step_the_time_and_the_memory(run):
    page, losses = Page(run / "report.html"), tiny.metrics(run, "eval_loss")
    record = json.loads((run / "run.json").read_text())
    opening = page.after("Best", 7)
    assert page.texts[page.texts.index("Best") - 1] == "run"
    assert losses[0] < losses[1]  # its held-out row is unlike the trained ones
    assert opening[0] == f"Eval loss {losses[0]:.4g}, before training"
    minutes, seconds = divmod(round(record["seconds"]), 60)
    assert opening[3:] == [
        "Wall time",
        f"0:{minutes:02}:{seconds:02}",
        "Peak memory",
        f"{record['peak_memory'] / 2**30:.1f} GiB",
    ]
    assert record["seconds"] > 0 and record["peak_memory"] > 4 * record["parameters"]


def test_grpo_opens_with_its_reward_and_shows_completions(tmp_path):
    grpo = {"rewards": {"name": "regex", "pattern": "e"}, "group_size": 4, "max_new_tokens": 4}
    run = areno.train(tiny.recipe(tmp_path, method="grpo", grpo=grpo, train={"steps": 2}))
    page, rewards = Page(run / "report.html"), tiny.metrics(run, "reward")
    assert page.after("Best", 3) == [page.after("Best")[0], "Reward", f"{rewards[0]:.4g} → {rewards[1]:.4g}"]
    assert page.after("Best")[0].startswith(f"Eval reward {max(tiny.metrics(run, 'eval_reward')):.4g}")
    best = tiny.metrics(run, "completions")[-1][0]
    assert page.after("Step 2", 3) == [best["row"], f"Reward {best['reward']:.4g}", best["text"].strip()]


def test_step_0_does_not_flatten_a_curve():
    drawn = chart.plot("", [[(0, 9.0), (10, 1.2), (20, 1.1), (30, 1.3)]])
    heights = [y for _, y in drawn.lines[0]]
    assert (drawn.start, len(heights)) == ("9", 3)
    assert max(heights) - min(heights) > (chart.BOTTOM - chart.TOP) / 2
    assert len(chart.plot("", [[(0, 1.4), (10, 1.1), (20, 1.3)]]).lines[0]) == 3
