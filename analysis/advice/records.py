"""What `recommend` returns. `--format json` prints these as they are."""

from __future__ import annotations

from dataclasses import dataclass

MEASURED, PREDICTED, ROOFLINE_ONLY = "measured", "predicted", "roofline-only"


@dataclass(frozen=True)
class Alternative:
    kernel_name: str
    latency_us: float


@dataclass(frozen=True)
class KernelChoice:
    """`latency_us` is None only when there is neither data nor a roofline. `unexplored` is the share of the
    tuning gain that a sweep could still bring: 0 after a full one, 1 before any."""

    source: str
    latency_us: float | None
    confidence: str
    evidence: str
    unexplored: float
    kernel_name: str | None = None
    alternatives: tuple[Alternative, ...] = ()


@dataclass(frozen=True)
class GemmEstimate:
    """`step_us` is the time of all `calls`, held to the roofline."""

    layer: str
    m: int
    n: int
    k: int
    calls: int
    choice: KernelChoice
    roofline_us: float | None
    step_us: float | None


@dataclass(frozen=True)
class Contributor:
    name: str
    step_us: float
    share_pct: float


@dataclass(frozen=True)
class StepEstimate:
    """One decode step. Bytes and times are one device's; tokens are the whole batch's."""

    batch: int
    tokens_per_s: float | None
    # True when no GEMM has a measured or predicted time.
    is_upper_bound: bool
    roofline_tokens_per_s: float | None
    weight_bound_tokens_per_s: float | None
    step_us: float | None
    gemm_us: float | None
    weight_bytes: float
    kv_cache_bytes: float
    gemms: list[GemmEstimate]
    contributors: list[Contributor]


@dataclass(frozen=True)
class Experiment:
    """`expected_saving_us` adds up one step at each batch size that the command covers."""

    layer: str
    expected_saving_us: float | None
    reason: str
    command: str


@dataclass(frozen=True)
class Recommendation:
    model: str
    parameters: float
    quantization: str
    seq_len: int
    tensor_parallel: int
    uses_graphs: bool
    device: str
    bandwidth_gb_s: float | None
    steps: list[StepEstimate]
    experiments: list[Experiment]
    notes: list[str]
    left_out: list[str]
