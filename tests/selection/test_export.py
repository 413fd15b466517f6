import itertools
import re
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kerneloracle.analysis import Predictor
from kerneloracle.analysis.selection.models.tree import least_loss_subset
from kerneloracle.schema.records import Device, Kernel, Problem
from tests.selection.sweeps import KERNELS, latency_us, random_problems, store, sweep
from tests.support.records import environment, gemm

AWKWARD_NAME = 'a "b" \\ \'\'\' """ */ ??/ $x é\n#error'
MAIN = """
#include <iostream>
#include <string>
#include "selector.hpp"
int main() {
    std::int64_t m, n, k;
    std::string dtype;
    while (std::cin >> m >> n >> k >> dtype) {
        const auto* kernel = kernel_oracle::select_kernel({m, n, k}, {dtype});
        std::cout << (kernel ? kernel->name : "none") << '\\0';
    }
}
"""


def export_python(cli, *arguments):
    notes = cli("analysis", "export", "--to", "python", "--out", "selector.py", *arguments).err
    return runpy.run_path("selector.py"), notes


def cpp_picks(cli, problems):
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    cli("analysis", "export", "--to", "cpp", "--out", "selector.hpp")
    Path("main.cpp").write_text(MAIN)
    subprocess.run(["c++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "main.cpp", "-o", "main"], check=True)
    lines = "".join(f"{problem.m} {problem.n} {problem.k} {problem.dtype}\n" for problem in problems)
    return (
        subprocess.run(["./main"], input=lines.encode(), capture_output=True, check=True)
        .stdout.decode()
        .split("\0")[:-1]
    )


def test_python_and_cpp_agree_with_the_product_on_every_shape(cli):
    aligned = replace(
        KERNELS[0], name=AWKWARD_NAME, requirements={"k": {"multiple_of": 2}, "m": {"max": 2000}}
    )
    known = random_problems(40) + random_problems(20, seed=1, dtype="bf16")
    attempts = sweep(known[:40], KERNELS, noise=0.05) + sweep(known[40:], KERNELS[2:8], noise=0.05)
    attempts += [
        (each, aligned, latency_us(each, aligned) / 2) for each in known if each.k % 2 == 0 and each.m <= 2000
    ]
    store("kerneloracle.db", attempts)
    edges = [gemm(*shape) for shape in itertools.product((1, 2000, 2001, 2**40), (1, 2**40), (1, 2))]
    problems = known + random_problems(50, seed=2) + random_problems(25, seed=3, dtype="bf16") + edges

    cli("analysis", "train", "--model", "tree", "--out", "model")
    predictor = Predictor("model")
    expected = [predictor.predict(problem, top=1).pick.kernel_name for problem in problems]
    assert AWKWARD_NAME in expected[60:] and len(set(expected)) > 5
    assert all(
        each.k % 2 == 0 and each.m <= 2000
        for each, name in zip(problems, expected, strict=True)
        if name == AWKWARD_NAME
    )

    exported, notes = export_python(cli)
    assert [
        exported["select_kernel"](**problem.dims, dtype=problem.dtype) for problem in problems
    ] == expected
    assert exported["select_kernel"](m=1, n=1, k=1, dtype="int8") is None
    assert exported["PARAMS"][AWKWARD_NAME] == aligned.params
    assert not re.search(r"^\s*(import|from) ", Path("selector.py").read_text(), re.MULTILINE)
    assert "Held-out efficiency: mean" in notes and exported["ABOUT"][2] in notes
    assert cpp_picks(cli, [*problems, gemm(1, dtype="int8")]) == [*expected, "none"]


def test_max_kernels_keeps_those_that_lose_least(cli):
    """The all-rounder is the best single kernel, but the best two are the specialists."""
    times_us = {"low": (10.0, 40.0), "high": (40.0, 10.0), "round": (12.0, 12.0), "slow": (50.0, 50.0)}
    store(
        "kerneloracle.db",
        [
            (gemm(m), name, times[m > 100])
            for m in (*range(1, 11), *range(1001, 1011))
            for name, times in times_us.items()
        ],
    )
    one, notes = export_python(cli, "--max-kernels", 1)
    assert list(one["PARAMS"]) == ["round"]
    assert "mean 83.33%" in notes
    two, notes = export_python(cli, "--max-kernels", 2)
    assert [two["select_kernel"](m=m, n=64, k=64) for m in (1, 20, 900, 1001)] == [
        "low",
        "low",
        "high",
        "high",
    ]
    assert "mean 100.00%" in notes


def test_swaps_repair_a_greedy_first_choice():
    assert least_loss_subset(np.array([[1, 0.8, 0], [0, 0.8, 1]]), 2).tolist() == [0, 2]


def test_a_kernel_is_not_exported_for_the_one_shape_that_it_failed_on(cli):
    attempts = [(gemm(m), "fast", "crashed" if m == 5 else 1.0) for m in range(1, 10)]
    store("kerneloracle.db", attempts + [(gemm(m), "slow", 50.0) for m in range(1, 10)])
    select_kernel = export_python(cli, "--max-kernels", 1)[0]["select_kernel"]
    assert [select_kernel(m=m, n=64, k=64) for m in (4, 5)] == ["fast", None]


def test_any_op_exports_but_only_one_device_at_a_time(cli):
    problem = Problem("scan", {"class": 5, "not a name": 6}, "fp32")
    store("kerneloracle.db", [(problem, Kernel("mine", "only"), 1.0)])
    exported, notes = export_python(cli)
    assert exported["select_kernel"](**{"class": 50, "not a name": 7}) == "only"
    assert "Held-out efficiency: unknown" in notes
    store("kerneloracle.db", [(gemm(8), "a", 1.0)], environment(Device("sm_90", 132)))
    assert "Choose with --arch" in cli("analysis", "export", "--to", "cpp", expect=2).err


def test_configs_that_share_a_name_stay_apart(cli):
    one, two = (Kernel("asm", "gemm", {"split_k": split_k}) for split_k in (1, 2))
    store("kerneloracle.db", [(gemm(8), two, 1.0), (gemm(512), one, 1.0)], is_winner_only=True)
    exported, _ = export_python(cli)
    picks = [exported["PARAMS"][exported["select_kernel"](m=m, n=64, k=64)] for m in (8, 512)]
    assert picks == [{"split_k": 2}, {"split_k": 1}]
