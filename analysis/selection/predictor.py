"""The public face of a model folder."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerneloracle.analysis.selection.answering import answer, usable_candidates
from kerneloracle.analysis.selection.answers import Answer
from kerneloracle.analysis.selection.dataset import CONTEXT_FIELDS
from kerneloracle.analysis.selection.folder import load_model
from kerneloracle.analysis.selection.loading import load_datasets
from kerneloracle.analysis.selection.requests import read_candidates, read_problem
from kerneloracle.analysis.selection.selector import Selector, selector_for
from kerneloracle.analysis.selection.training import train_selector
from kerneloracle.schema.database import Database
from kerneloracle.schema.errors import OracleError, UsageError
from kerneloracle.schema.hardware import canonical_arch
from kerneloracle.schema.ops import canonical_op, cost_of
from kerneloracle.schema.records import Device, Problem
from kerneloracle.schema.views import Filters

Config = Mapping[str, Any]


class Predictor:
    """Picks kernels with a model that `analysis train` wrote.

    A problem is a `Problem`, or a dict of its dimensions with, where the model leaves a choice, `dtype`,
    `layout`, `op`, `arch` and `num_cus`. A kernel config is a dict of `kernel_name` and its parameters.
    """

    def __init__(self, model_dir: str | Path) -> None:
        self._selectors: Sequence[Selector] = load_model(model_dir)

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(selector.scope.device for selector in self._selectors))

    def rank_kernels(
        self, problem: Problem | Config, kernel_configs: Iterable[Config]
    ) -> list[tuple[str, float]]:
        """(kernel_name, predicted TFLOPS), best first, without the kernels that cannot run the problem.

        TFLOPS are NaN for an op without a cost formula.
        """
        selector, wanted, _ = self._resolve(problem, None)
        pairs = usable_candidates(selector, read_candidates(wanted, kernel_configs, selector.training))
        if not len(pairs):
            return []
        score, latency_us = selector.predict(pairs)
        order = np.argsort(-score, kind="stable")
        tflops = (cost_of(wanted).flops or math.nan) / latency_us[order] / 1e6
        return list(zip(pairs.kernels.names[pairs.kernel[order]].tolist(), tflops.tolist(), strict=True))

    def predict(
        self,
        problem: Problem | Config,
        kernel_configs: Iterable[Config] | None = None,
        *,
        top: int = 5,
        device: Device | None = None,
    ) -> Answer:
        """The pick and up to `top - 1` alternatives: measured if the model was trained on this problem.

        Without `kernel_configs`, the candidates are the training kernels for its dtypes, layout and variant.
        """
        if top < 1:
            raise UsageError(f"top must be at least 1, not {top}.")
        selector, wanted, notes = self._resolve(problem, device)
        given = None if kernel_configs is None else read_candidates(wanted, kernel_configs, selector.training)
        return answer(selector, wanted, given, top, notes)

    def _resolve(
        self, problem: Problem | Config, device: Device | None
    ) -> tuple[Selector, Problem, list[str]]:
        if isinstance(problem, Problem):
            problem = {name: getattr(problem, name) for name in ("op", "dims", *CONTEXT_FIELDS)}
        if not isinstance(problem, Mapping):
            raise UsageError(
                f'A problem is a dict such as {{"m": 16, "n": 4096, "k": 4096}}, not {problem!r}.'
            )
        fields = {**problem, **(vars(device) if device else {})}
        selector = self._selector(fields)
        return selector, *read_problem(fields, selector)

    def _selector(self, fields: Config) -> Selector:
        op = fields.get("op") or fields.get("op_type")
        wanted = {
            "arch": fields.get("arch") and canonical_arch(fields["arch"]),
            "num_cus": fields.get("num_cus"),
            "op": op and canonical_op(op),
        }
        keys = dict.fromkeys(
            (each.scope.device.arch, each.scope.device.num_cus, each.scope.op) for each in self._selectors
        )
        matches = [
            key
            for key in keys
            if all(not value or value == has for value, has in zip(wanted.values(), key, strict=True))
        ]
        if len(matches) > 1 and not op and "k" in fields:
            matches = [key for key in matches if key[2] == "gemm"] or matches
        if len(matches) != 1:
            covered = "; ".join(f"--arch {arch} --num-cus {num_cus} --op {op}" for arch, num_cus, op in keys)
            if matches:
                raise UsageError(f"The model covers several devices or ops. Name one of: {covered}")
            asked = ", ".join(f"{name} {value}" for name, value in wanted.items() if value)
            raise OracleError(
                f"The model was not trained for {asked}. Train one that is; this one covers: {covered}"
            )
        arch, num_cus, op = matches[0]
        device = Device(arch, num_cus, fields.get("product") or "")
        selector = selector_for(
            self._selectors, device, op, fields.get("timing") or "", fields.get("origin") or ""
        )
        assert selector is not None
        return selector


class DatabasePredictor(Predictor):
    """Trains in memory, for a caller that has a database but no model folder."""

    def __init__(self, database: Database, filters: Filters, kind: str = "gbdt") -> None:
        self._selectors = [train_selector(kind, data) for data in load_datasets(database, filters)]
