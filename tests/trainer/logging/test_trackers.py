import pytest

import areno
from tests import tiny


def train(folder, **settings):
    return areno.train(tiny.recipe(folder, train=settings))


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(tmp_path, trackers=["tensorboard"])
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "eval_loss"):
        assert [event.value for event in logged.Scalars(key)] == pytest.approx(tiny.metrics(run, key))
