"""The shipped prior, against H100 measurements that it was not trained on."""

from random import Random

import numpy as np
import pytest
from scipy.stats import spearmanr

from autosched import workloads
from autosched.cost_model import BoostedModel, Prior
from autosched.cost_model.features import kernels_of
from autosched.cost_model.trees import Group, Trees
from autosched.rules import DECISIONS
from autosched.search.setup import Experience, make_search
from benchmarks.prior_training import corpus, data, fit
from benchmarks.studies.recording import RECORDED
from benchmarks.studies.replaying import recording
from tests.support.pinning import space_of


def ranking_quality(recorded, prior):
    scores = BoostedModel(recorded.space, prior, 0).scores(recorded.traces)
    times = np.array([recorded.latencies[trace.key] for trace in recorded.traces])
    return spearmanr(scores, -times).statistic, recorded.best / times[np.argsort(scores)[-8:]].min()


@pytest.mark.parametrize("name", RECORDED)
def test_it_ranks_unseen_workloads_better_than_the_roofline(name):
    """If the rules or the features change, this says whether to measure and train again."""
    recorded = recording(name)
    assert len(recorded.traces) > 400
    correlation, best_of_eight = ranking_quality(recorded, Prior.shipped(recorded.space.hardware))
    assert correlation > ranking_quality(recorded, Prior())[0] + 0.02 and best_of_eight > 0.9


def test_every_feature_that_it_was_trained_on_is_still_made():
    made, rng = set(), Random(0)
    for number in (*range(34), 2000, 2011):
        space = space_of(corpus.workload(number), "nvidia/nvidia-h100")
        for _ in range(30):
            made.update(*(kernel.features for kernel in kernels_of(space.sample(rng), space)))
    (trees,) = Prior.shipped(space.hardware).layers
    # A sweep has a patch for each of its axes, however many they are.
    named = {name for name in trees.columns if "=" not in name and not name.startswith("patch_")}
    assert named <= made | DECISIONS


@pytest.mark.parametrize("target", ["nvidia/nvidia-a100", "gfx942", "cpu"])
def test_it_changes_no_proposal_on_hardware_that_it_has_not_seen(target):
    space = space_of(workloads.matmul(512, 512, 512), target)
    usual, without = (make_search(space, 0, x).propose(4) for x in (None, Experience(Prior(), {})))
    assert [trace.key for trace in usual] == [trace.key for trace in without]


def test_training_on_some_logs_helps_on_another_and_survives_a_file(tmp_path):
    *others, last = RECORDED
    paths = [recording(name).path for name in others]
    groups = fit.groups_of(data.read(paths), "nvidia/nvidia-h100")
    Trees.fit(list(groups.values()), 60, fit.SETTINGS).save(path := tmp_path / "trees")
    trained, plain = (
        ranking_quality(recording(last), x) for x in (Prior((Trees.load(path),)), Prior())
    )
    assert len(groups) == 3 and trained[0] > plain[0]


def test_trees_find_each_kernels_time_from_the_sums_alone():
    rng, truth = np.random.default_rng(0), np.array([1.0, 2.0, 0.5, 1.5])
    kinds = rng.integers(4, size=(300, 2))
    rows = [{"kind": kind} for kind in kinds.ravel()]
    group = Group(rows, np.zeros(len(rows)), np.log(truth[kinds].sum(1)), [2] * len(kinds))
    trees = Trees.fit([group], 300, {"eta": 0.3, "min_child_weight": 0})
    found = np.exp(trees.corrections([{"kind": kind} for kind in range(4)]))
    np.testing.assert_allclose(found, truth, rtol=0.02)


def test_exact_and_tf32_trials_both_train_it():
    log = data.read([data.FOLDER / "h100-layers.jsonl.xz"])
    trials = [(x, str(x.trial.decisions)) for x in log.records]
    keys = [next(x.workload for x, text in trials if name in text) for name in ("fma", "tf32")]
    log.records[:] = [record for record in log.records if record.workload in keys]
    assert set(fit.groups_of(log, "nvidia/nvidia-h100")) == {(keys[0], False), (keys[1], True)}
