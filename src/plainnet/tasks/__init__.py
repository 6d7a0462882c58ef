"""What a target is: its encoding, loss, activation and metrics. No other module looks inside one, but the report."""

from plainnet.tasks.base import Loss, Score, Task
from plainnet.tasks.classes import Classes
from plainnet.tasks.multilabel import Multilabel
from plainnet.tasks.regression import Regression

__all__ = ["TASKS", "Loss", "Score", "Task"]
TASKS: dict[str, Task] = {task.name: task for task in [Classes(), Multilabel(), Regression()]}
