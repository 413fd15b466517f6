import csv
import json
import os
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

from kerneloracle.schema.records import Device, Kernel
from tests.support.commands import BIN
from tests.support.records import environment, gemm, record

TINY = "hidden_size=64,layers=2,heads=4,kv_heads=2,intermediate_size=96,vocab_size=256,batch=4,seq_len=100"
# (n, k) of TINY's layers. All but the last are called twice a step.
WEIGHTS = {
    "qkv_proj": (128, 64),
    "o_proj": (64, 64),
    "gate_up_proj": (192, 64),
    "down_proj": (64, 96),
    "lm_head": (256, 64),
}
VENDOR = Kernel("torch", "torch", is_baseline=True)


@pytest.fixture
def advise(cli):
    return lambda *arguments: json.loads(cli("analysis", "recommend", *arguments, "--format", "json").out)


def measure(database, layers, latency_us=10.0, where=None):
    times = {
        "fast": latency_us,
        "next": 1.1 * latency_us,
        VENDOR: 1.25 * latency_us,
        "broken": "wrong_result",
    }
    attempts = [
        (gemm(4, *WEIGHTS[layer]), kernel, time) for layer in layers for kernel, time in times.items()
    ]
    record(database, attempts, where)


def sources(advice):
    return {each["layer"]: each["choice"]["source"] for each in advice["steps"][0]["gemms"]}


def test_weight_traffic_bounds_a_7b_model_at_1016_tokens_a_second(cli, advise):
    arguments = ["--params", "7B", "--quant", "Q4_K", "--bandwidth", 1000, "--num-cus", 60, "--batch", 4]
    # 7e9 x 0.5625 bytes = 3.9375 GB, read once in 3.9375 ms for 4 tokens.
    (step,) = advise(*arguments)["steps"]
    assert step["tokens_per_s"] == pytest.approx(4 / 0.0039375)
    assert "at most 1,016 tokens/s (upper bound" in cli("analysis", "recommend", *arguments).out

    (step,) = advise(*arguments, "--hidden-size", 4096, "--layers", 32, "--heads", 32, "--seq-len", 512)[
        "steps"
    ]
    kv_cache_bytes = 4 * 512 * 32 * 2 * 4096 * 2
    assert step["weight_bound_tokens_per_s"] == pytest.approx(4 / 0.0039375)
    assert step["tokens_per_s"] == pytest.approx(4 / (0.0039375 + kv_cache_bytes / 1e12))
    assert sum(part["share_pct"] for part in step["contributors"]) == pytest.approx(100)


def test_large_batches_are_bounded_by_arithmetic(advise):
    (step,) = advise("--params", "1B", "--bandwidth", 1000, "--peak-tflops", 100, "--batch", 1000)["steps"]
    assert step["tokens_per_s"] == pytest.approx(100e12 / 2e9)


def test_measured_gemms_add_up_with_their_call_counts(database, db_url, advise):
    measure(database, WEIGHTS)
    advice = advise(TINY, "--db", db_url)
    (step,) = advice["steps"]
    kv_cache_us = 4 * 100 * 2 * 2 * 2 * 16 * 2 / 5300e3
    assert step["gemm_us"] == 9 * 10
    assert step["tokens_per_s"] == pytest.approx(4e6 / (90 + kv_cache_us))
    assert not step["is_upper_bound"]
    choice = step["gemms"][0]["choice"]
    assert (choice["source"], choice["kernel_name"], choice["confidence"]) == ("measured", "fast", "high")
    assert [other["kernel_name"] for other in choice["alternatives"]] == ["next", "torch"]
    assert advice["experiments"] == []
    assert advise(TINY, "--db", db_url, "--no-graphs")["steps"][0]["step_us"] == pytest.approx(
        step["step_us"] + 9 * 5
    )


def test_times_from_a_warm_cache_never_lift_the_estimate_above_the_roofline(local_database, advise):
    measure(local_database, WEIGHTS, latency_us=1e-5)
    advice = advise(TINY)
    (step,) = advice["steps"]
    assert step["tokens_per_s"] <= step["roofline_tokens_per_s"]
    assert any("beat the roofline" in note for note in advice["notes"])


def test_other_shapes_are_predicted_and_the_costliest_is_suggested_first(cli, local_database, advise):
    measure(local_database, ["qkv_proj", "o_proj", "down_proj"])
    advice = advise(TINY)
    assert [layer for layer, source in sources(advice).items() if source == "predicted"] == [
        "gate_up_proj",
        "lm_head",
    ]
    first, second = advice["experiments"]
    assert (first["layer"], second["layer"]) == ("gate_up_proj", "lm_head")
    assert first["expected_saving_us"] > second["expected_saving_us"] > 0
    assert any("gain 20.0%" in note for note in advice["notes"])

    cli("analysis", "train", "--out", "selector")
    assert sources(advise(TINY, "--model-dir", "selector", "--db", "absent.db")) == sources(advice)


@pytest.mark.parametrize(
    "other", [["--quant", "Q6_K"], ["--quant", "bf16"], ["--device", "MI325X"], ["--bandwidth", 900]]
)
def test_results_of_another_type_or_device_are_not_used(local_database, advise, other):
    measure(local_database, WEIGHTS)
    advice = advise(TINY, *other)
    assert set(sources(advice).values()) == {"roofline-only"}
    assert advice["steps"][0]["is_upper_bound"]


def test_times_of_two_methods_are_never_added_up(local_database, advise):
    measure(local_database, WEIGHTS)
    measure(local_database, ["o_proj"], latency_us=1.0, where=environment(timing="graph-warm"))
    assert advise(TINY)["steps"][0]["gemm_us"] == 90


def test_winners_of_an_older_stack_are_worth_measuring_again(local_database, advise):
    measure(local_database, WEIGHTS)
    measure(local_database, list(WEIGHTS)[:-1], where=environment(stack="stack 2"))
    assert [experiment["layer"] for experiment in advise(TINY)["experiments"]] == ["lm_head"]


def test_a_device_without_limits_or_data_gets_no_invented_figure(cli):
    output = cli("analysis", "recommend", TINY, "--arch", "gfx1100").out
    assert "no estimate without measurements or a bandwidth" in output
    assert "collector sweep --arch gfx1100" in output


def test_csv_has_a_row_for_each_gemm_and_batch_size(cli):
    finished = cli(
        "analysis", "recommend", "gpt2", "--device", "h100", "--batch", "1,2", "--batch", 4, "--format", "csv"
    )
    assert [row["batch"] for row in csv.DictReader(finished.out.splitlines())] == [
        *"1" * 5,
        *"2" * 5,
        *"4" * 5,
    ]
    assert "leaves out" in finished.err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["gpt2", "--device", "abacus"], "abacus"),
        (["gpt2", "--bandwidth", "0"], "--bandwidth"),
        (["gpt2", "--bandwidth", "nan"], "--bandwidth"),
        (["gpt2", "--device", "MI300X", "--arch", "sm_90"], "--arch"),
        (["gpt2", "--device", "MI300X", "--tp", "5"], "tp (5)"),
        (["gpt2", "--device", "MI300X", "--layout", "diagonal"], "--layout"),
        (["--device", "MI300X"], "hidden_size"),
        (["gpt2"], "Which device"),
    ],
)
def test_nonsense_is_refused_by_name(cli, local_database, arguments, named):
    measure(local_database, ["o_proj"])
    measure(local_database, ["o_proj"], where=replace(environment(), device=Device("gfx950", 256)))
    assert named in cli("analysis", "recommend", *arguments, expect=2).err


def test_a_suggested_experiment_runs_as_printed_and_is_then_no_longer_suggested(cli, advise):
    arguments = [TINY, "--batch", "1,2", "--quant", "bf16", "--device", "cpu", "--db", "it's here.db"]
    first, *others = re.findall(
        r"^ +(collector sweep .*)", cli("analysis", "recommend", *arguments).out, re.MULTILINE
    )
    subprocess.run(first, shell=True, check=True, env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"})
    advice = advise(*arguments)
    assert sources(advice)["gate_up_proj"] == "measured"
    assert {experiment["command"] for experiment in advice["experiments"]} == set(others)
    plan = cli(
        "collector", "sweep", "--shapes", f"{TINY},batch=1|2,quant=bf16", "--db", "it's here.db", "--dry-run"
    )
    assert "10 pairs, 8 to measure" in plan.out


@pytest.mark.parametrize(
    ("device", "quant"), [("MI300X", "fp8"), ("A100", "fp8"), ("H100", "int8"), ("cpu", "Q4_K")]
)
def test_suggested_experiments_have_kernels_to_measure(cli, advise, device, quant):
    command = advise("mixtral-8x7b,batch=1", "--device", device, "--quant", quant)["experiments"][0][
        "command"
    ]
    plan = cli(*shlex.split(command), "--dry-run")
    assert "gemm" in plan.out
