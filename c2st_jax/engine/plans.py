"""How a study or a batch runs a task so that many settings share each program.

A built-in's whole numbers become data, its features are padded, and it may be cut into stages, of which other tasks
share some. A user's class may read its fields as Python's numbers, and so runs whole and as it is.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import is_built_in
from c2st_jax.core.method import Stage, Task
from c2st_jax.core.padded import at_most
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.protocols import HasStages, PadsFeatures, PadsFields

Node = TypeVar("Node", Task, AbstractProblem)


class Plan(NamedTuple):
    """The plan for samples of at most this shape. Unless it `shares`, it leaves everything as it is."""

    shape: Shape
    cpu: bool
    shares: bool = True

    def data_fields(self, node: Task | AbstractProblem) -> dict[str, object]:
        if self.shares and is_built_in(node) and isinstance(node, PadsFields):
            return node.padded_fields(self.shape, self.shape.capacity(self.cpu))
        return {}

    def padded(self, node: Node) -> Node:
        """Return the task or the problem with its whole numbers as data."""
        fields = self.data_fields(node)
        return dataclasses.replace(node, **fields) if fields else node  # type: ignore[arg-type]

    def largest(self, task: Task) -> Task:
        """Return the task with plain fields that fill their rooms, which set the memory and the width of a program."""
        fields = {name: at_most(value) for name, value in self.data_fields(task).items()}
        return dataclasses.replace(task, **fields) if fields else task

    def pads_features(self, task: Task) -> bool:
        return self.shares and is_built_in(task) and isinstance(task, PadsFeatures)

    def features(self, task: Task) -> int:
        """Return the number of features that the task's rows are padded to."""
        return cast(PadsFeatures, task).feature_room(self.shape.d) if self.pads_features(task) else self.shape.d

    def stages(self, task: Task) -> Sequence[Stage | Task]:
        """Return what to compile, in order."""
        task, design = self.padded(task), self.shape.design
        # Strata and several samples are reduced to two classes on the way, whose sizes vary from trial to trial.
        can_split = self.shares and design.one_contrast and not design.large_strata
        return task.stages() if can_split and is_built_in(task) and isinstance(task, HasStages) else (task,)
