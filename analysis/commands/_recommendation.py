"""Printing a recommendation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kerneloracle.analysis.advice.records import (
    Experiment,
    GemmEstimate,
    KernelChoice,
    Recommendation,
    StepEstimate,
)
from kerneloracle.analysis.report.labels import figure, short_names
from kerneloracle.schema.commands.output import note, print_json, print_rows, say

_GEMM_COLUMNS = ("layer", "m", "n", "k", "calls", "latency_us", "source")
_KERNEL_COLUMNS = ("confidence", "kernel_name")
_NUM_CONTRIBUTORS = 4


def print_recommendation(advice: Recommendation, output_format: str) -> None:
    if output_format == "json":
        print_json(asdict(advice))
    elif output_format == "csv":
        rows = [
            _step_row(step) | row for step in advice.steps for row in list(map(_gemm_row, step.gemms)) or [{}]
        ]
        print_rows(rows, "csv")
        for line in _closing_lines(advice):
            note(line)
    else:
        _print_text(advice)


def _print_text(advice: Recommendation) -> None:
    count = (
        f"{advice.parameters / 1e9:.3g}B" if advice.parameters >= 1e9 else f"{advice.parameters / 1e6:.3g}M"
    )
    bandwidth = f" at {advice.bandwidth_gb_s:,g} GB/s" if advice.bandwidth_gb_s else ""
    say(f"{advice.model} ({count} parameters, {advice.quantization}) on {advice.device}{bandwidth}")
    graphs = "on" if advice.uses_graphs else "off"
    say(f"Sequence length {advice.seq_len:,}, tensor parallelism {advice.tensor_parallel}, graphs {graphs}")
    for step in advice.steps:
        say()
        _print_step(step)
    if advice.experiments:
        say("\nSuggested experiments, by the time they should save in one step at each batch size:")
        for rank, experiment in enumerate(advice.experiments, 1):
            _print_experiment(rank, experiment)
    elif advice.steps[0].gemms:
        say("\nEvery GEMM is fully measured, so there is no experiment to suggest.")
    say()
    for line in _closing_lines(advice):
        say(line)


def _print_step(step: StepEstimate) -> None:
    say(f"Batch {step.batch}: {_verdict(step)}")
    if step.roofline_tokens_per_s and step.weight_bound_tokens_per_s:
        bound = f"{figure(step.weight_bound_tokens_per_s)} tokens/s for {_size(step.weight_bytes)} of weights"
        if step.kv_cache_bytes:
            bound += f", {figure(step.roofline_tokens_per_s)} with {_size(step.kv_cache_bytes)} of KV cache"
        say(f"Traffic bound: {bound}")
    if not step.gemms:
        return
    if step.contributors:
        shares = (f"{part.name} {part.share_pct:.0f}%" for part in step.contributors[:_NUM_CONTRIBUTORS])
        say(f"Largest contributors: {', '.join(shares)}")
    rows = [_gemm_row(gemm) for gemm in step.gemms]
    print_rows(rows, columns=_GEMM_COLUMNS if step.is_upper_bound else _GEMM_COLUMNS + _KERNEL_COLUMNS)
    for gemm in step.gemms:
        if gemm.choice.kernel_name:
            say(f"  {gemm.layer}: {gemm.choice.evidence}")
        if gemm.choice.alternatives:
            names = short_names(
                [gemm.choice.kernel_name or "", *(other.kernel_name for other in gemm.choice.alternatives)]
            )
            say(f"    then {_alternatives(gemm.choice, names)}")


def _verdict(step: StepEstimate) -> str:
    if step.tokens_per_s is None or step.step_us is None:
        return "no estimate without measurements or a bandwidth"
    rate, duration = f"{figure(step.tokens_per_s)} tokens/s", f"{figure(step.step_us / 1e3)} ms a step"
    if step.is_upper_bound:
        return f"at most {rate} (upper bound: roofline only), {duration}"
    sources = Counter(gemm.choice.source for gemm in step.gemms)
    return (
        f"{rate} (GEMMs: {', '.join(f'{count} {source}' for source, count in sources.items())}), {duration}"
    )


def _print_experiment(rank: int, experiment: Experiment) -> None:
    saving = (
        f"about {figure(experiment.expected_saving_us)} us; "
        if experiment.expected_saving_us is not None
        else ""
    )
    say(f"{rank}. {experiment.layer} ({saving}{experiment.reason})")
    say(f"   {experiment.command}")


def _closing_lines(advice: Recommendation) -> list[str]:
    return [*advice.notes, "The estimate leaves out:", *(f"- {part}" for part in advice.left_out)]


def _size(num_bytes: float) -> str:
    return f"{figure(num_bytes / 1e9)} GB" if num_bytes >= 1e9 else f"{figure(num_bytes / 1e6)} MB"


def _step_row(step: StepEstimate) -> dict[str, Any]:
    return {
        name: getattr(step, name)
        for name in ("batch", "tokens_per_s", "is_upper_bound", "roofline_tokens_per_s")
    }


def _gemm_row(gemm: GemmEstimate) -> dict[str, Any]:
    row = asdict(gemm)
    row |= row.pop("choice")
    return row | {"alternatives": _alternatives(gemm.choice, {})}


def _alternatives(choice: KernelChoice, shown_names: Mapping[str, str]) -> str:
    return ", ".join(
        f"{shown_names.get(other.kernel_name, other.kernel_name)} "
        f"{other.latency_us / choice.latency_us - 1:+.1%}"
        for other in choice.alternatives
        if choice.latency_us
    )
