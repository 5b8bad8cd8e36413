"""What is asked of a classifier: one class for each image, or any number of them."""

from fewlabel.data.label_syntax import LabelSyntax
from fewlabel.results import FitResult
from fewlabel.tasks.base import Task
from fewlabel.tasks.multi_label import MultiLabel
from fewlabel.tasks.single_label import SingleLabel

__all__ = ["MULTI_LABEL", "SINGLE_LABEL", "Task", "task_for", "task_of"]

SINGLE_LABEL, MULTI_LABEL = SingleLabel(), MultiLabel()


def task_for(syntax: LabelSyntax) -> Task:
    """The task of labels, or of a classifier, with this `syntax`."""
    return next(task for task in (SINGLE_LABEL, MULTI_LABEL) if task.syntax == syntax)


def task_of(result: FitResult) -> Task:
    return MULTI_LABEL if result.multi_label else SINGLE_LABEL
