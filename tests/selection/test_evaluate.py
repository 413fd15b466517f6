import json
from pathlib import Path

import numpy as np
import pytest

from kerneloracle.analysis import Predictor
from kerneloracle.schema.records import Kernel
from tests.selection.sweeps import store
from tests.support.records import gemm

A, B, C = (
    Kernel("ck", name, {"pipeline": pipeline, "tile_m": 64})
    for name, pipeline in zip("abc", ("mem", "compv3", "compv4"), strict=True)
)
OUTCOMES = {
    gemm(31, 64, 511): (10.0, 20.0, 30.0),
    gemm(32, 64, 512): (20.0, 10.0, 30.0),
    gemm(256, 128, 4095): ("crashed", 10.0, 30.0),
    gemm(4096, 64, 4096): (50.0, 60.0, 40.0),
}


@pytest.fixture
def _model_and_results(cli):
    """The model always ranks a, b, c."""
    order = [(gemm(m), kernel, 10.0 + place) for m in (8, 9) for place, kernel in enumerate((A, B, C))]
    cli("analysis", "train", "--db", store("train.db", order), "--model", "nearest", "--out", "model")
    store(
        "kerneloracle.db",
        [
            (problem, *pair)
            for problem, times in OUTCOMES.items()
            for pair in zip((A, B, C), times, strict=True)
        ],
    )


@pytest.fixture
def report(cli, _model_and_results):
    out = cli(
        "analysis", "evaluate", "--model_dir", "model", "--by", "tile_m", "--by", "n", "-o", "out.json"
    ).out
    assert "global_metrics" in out and "Predicted TFLOPS, latency and bandwidth agree" in out
    return json.loads(Path("out.json").read_text())


def test_ck_forgives_a_failing_pick_and_the_strict_figures_do_not(report):
    ck, strict = report["global_metrics"], report["strict_metrics"]
    assert " ".join(ck) == (
        "r2 rmse mae num_valid_rows num_shapes efficiency_mean efficiency_p10 efficiency_p50 efficiency_min "
        "ndcg_at_1 top3_hit_rate top5_hit_rate top10_hit_rate"
    )
    assert (ck["num_valid_rows"], ck["num_shapes"]) == (11, 4)
    assert (ck["efficiency_mean"], strict["efficiency_mean"]) == pytest.approx((3.3 / 4, 2.3 / 4))
    assert (ck["ndcg_at_1"], strict["ndcg_at_1"], ck["top3_hit_rate"]) == (0.5, 0.25, 1)
    assert [row["efficiency"] for row in report["per_shape_efficiency"]] == [1, 0.5, 0, 0.8]


def test_errors_are_those_of_the_predictors_tflops(report):
    errors = []
    for problem, times in OUTCOMES.items():
        predicted = dict(Predictor("model").rank_kernels(problem, [{"kernel_name": name} for name in "abc"]))
        for name, time_us in zip("abc", times, strict=True):
            if time_us != "crashed":
                errors.append(predicted[name] - 2 * problem.m * problem.n * problem.k / time_us / 1e6)
    assert report["global_metrics"]["mae"] == pytest.approx(np.mean(np.abs(errors)))
    assert report["global_metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))


def test_slices_follow_cks_edges(report):
    def means(slices):
        return {name: part["mean"] for name, part in slices.items()}

    assert means(report["shape_family_metrics"]) == {
        "tiny_m": 1,
        "small_m": 0.5,
        "medium_m": 0,
        "large_m": 0.8,
    }
    assert means(report["k_regime_metrics"]) == {"shallow_k": 1, "medium_k": 0.25, "deep_k": 0.8}
    assert means(report["aspect_metrics"]) == {"wide": 1, "square": 0.25, "tall": 0.8}
    assert report["pipeline_metrics"] == {
        "mem": pytest.approx({"count": 4, "mean": 0.575, "p10": 0.15, "min": 0})
    }
    assert {name: list(parts) for name, parts in report["by"].items()} == {
        "tile_m": ["64"],
        "n": ["64", "128"],
    }


@pytest.mark.usefixtures("_model_and_results")
def test_an_unknown_slice_lists_the_known_ones(cli):
    assert (
        "pipeline, tile_m"
        in cli("analysis", "evaluate", "--model-dir", "model", "--by", "tile", expect=2).err
    )


def test_importances_are_shares_largest_first(cli, model_dir, unseen_db):
    out = cli("analysis", "evaluate", "--model-dir", model_dir, "--db", unseen_db, "--format", "json").out
    shares = list(json.loads(out)["feature_importances"].values())
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(1)
