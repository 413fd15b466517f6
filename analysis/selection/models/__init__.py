"""The kinds of model, by the names that `--model` takes."""

from kerneloracle.analysis.selection.models.base import Model
from kerneloracle.analysis.selection.models.ck import Ck
from kerneloracle.analysis.selection.models.forest import Forest
from kerneloracle.analysis.selection.models.gbdt import Gbdt
from kerneloracle.analysis.selection.models.nearest import Nearest
from kerneloracle.analysis.selection.models.tree import Tree

MODELS: dict[str, type[Model]] = {"gbdt": Gbdt, "ck": Ck, "forest": Forest, "tree": Tree, "nearest": Nearest}
