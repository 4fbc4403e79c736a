"""A tower's trace and its graph give the features of the tower itself."""

from functools import partial

import pytest
import torch

from areno.data import load_tokenizer, prepare
from areno.data.images.processor import FAMILIES
from areno.models.load import trainable_model
from areno.models.vision.graphs import TIMES_SEEN, TowerGraphs, traced
from areno.models.vision.tower import PIXELS, tower_of
from areno.recipe import load_recipe
from tests.images import seeing
from tests.models.test_wrappers import HostReads

WITHOUT_GRAPHS = ("gemma4", "idefics3")
"""They pick out the real patches or tiles by a mask, and so wait for the GPU."""


def tower_and_images(folder, family, monkeypatch, device):
    """Several of one size. The model must outlive its tower."""
    paths = [folder / f"{number}.png" for number in range(TIMES_SEEN + 2)]
    for number, path in enumerate(paths):
        seeing.picture(number, 20, 12).save(path)
    rows = [{"messages": [seeing.said("user", path, "red"), seeing.said("assistant", "blue")]} for path in paths]
    recipe = load_recipe(seeing.recipe(folder, family, monkeypatch, rows))
    tokenizer = load_tokenizer(recipe)
    model = trainable_model(recipe, tokenizer, torch.float32, device)
    return model, tower_of(model), [row.images[0] for row in prepare(recipe, tokenizer).train]


@seeing.needs_processor
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in WITHOUT_GRAPHS])
def test_a_trace_serves_other_pixels_and_reads_nothing_on_the_host(family, tmp_path, monkeypatch, device):
    _model, tower, images = tower_and_images(tmp_path, family, monkeypatch, device)
    expected = tower.features(images[1:2])[0]
    first, second = ({name: own.to(device) for name, own in tower.processor.tensors(one).items()} for one in images[:2])
    others = {name: first[name] for name in tower._arguments & first.keys() - {PIXELS}}
    trace = traced(partial(tower._forward, others), first[PIXELS])
    with HostReads([]) as reads:
        features = trace(second[PIXELS])
    assert torch.equal(features, expected)
    assert not reads.found


@pytest.mark.gpu
@seeing.needs_processor
@pytest.mark.parametrize("family", FAMILIES)
def test_a_size_that_keeps_coming_gets_a_graph_with_the_same_bits(family, tmp_path, monkeypatch, device):
    _model, tower, images = tower_and_images(tmp_path, family, monkeypatch, device)
    tower._cache.room = 0
    expected = tower.features(images)
    tower.graphs = TowerGraphs()
    assert all(map(torch.equal, tower.features(images), expected))
    assert len(tower.graphs._graphs) == (family not in WITHOUT_GRAPHS)


@pytest.mark.gpu
def test_a_trace_that_misses_a_write_is_not_used():
    def forward(pixels):
        features = torch.zeros_like(template)
        features[:2].copy_(pixels[:2])
        return features.clone() + pixels

    graphs, template = TowerGraphs(), torch.ones(4, device="cuda")
    graphs.record("size", forward, template)
    assert graphs.run("size", forward, 3 * template).tolist() == [6, 6, 3, 3]
