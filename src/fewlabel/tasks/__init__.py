"""What is asked of a classifier: one class for each image, any number, or whether it is normal."""

from fewlabel.data.label_syntax import LabelSyntax
from fewlabel.results import FitResult
from fewlabel.tasks.base import Task
from fewlabel.tasks.multi_label import MultiLabel
from fewlabel.tasks.novelty import Novelty
from fewlabel.tasks.single_label import SingleLabel

__all__ = ["MULTI_LABEL", "SINGLE_LABEL", "Task", "task_for", "task_of"]

SINGLE_LABEL, MULTI_LABEL, _NOVELTY = SingleLabel(), MultiLabel(), Novelty()


def task_for(syntax: LabelSyntax) -> Task:
    """The task of labels, or of a classifier, with this `syntax`."""
    return next(task for task in (SINGLE_LABEL, MULTI_LABEL, _NOVELTY) if task.syntax == syntax)


def task_of(result: FitResult) -> Task:
    if result.is_of_one_class:
        return _NOVELTY
    return MULTI_LABEL if result.multi_label else SINGLE_LABEL
