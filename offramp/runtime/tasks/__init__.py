"""The table of an encoder's tasks."""

from offramp.runtime.tasks.answers import Extract
from offramp.runtime.tasks.base import Item, Result, Task, scores_of
from offramp.runtime.tasks.embeddings import Embed
from offramp.runtime.tasks.entities import Tag
from offramp.runtime.tasks.images import ClassifyImage
from offramp.runtime.tasks.labels import Choose, Classify, ClassifyMany, Regress
from offramp.runtime.tasks.ranking import Rank
from offramp.runtime.tasks.zero_shot import ClassifyZeroShot

__all__ = ["TASKS", "Item", "Result", "Task", "scores_of"]

TASKS: dict[str, type[Task]] = {
    "classification": Classify,
    "multi-label": ClassifyMany,
    "regression": Regress,
    "reranking": Rank,
    "zero-shot": ClassifyZeroShot,
    "choice": Choose,
    "embedding": Embed,
    "token-classification": Tag,
    "question-answering": Extract,
    "image-classification": ClassifyImage,
}
