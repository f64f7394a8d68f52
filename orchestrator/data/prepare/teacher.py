"""A teacher's logits for the training rows, computed once."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from orchestrator.data.io.blocks import Array
from orchestrator.data.kinds.arrays import LabelledArrays
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.passes import PartPlan
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.task import Prediction
from orchestrator.training.saved_model import load_model

_BATCH = 256
_KEY = "train.distill.teacher"


class Teacher:
    def __init__(self, model: Folder, kind: Kind, student: DataInfo, dataset: Any) -> None:
        """`dataset` is the student's, if its rows are indices into one."""
        saved = self._saved = load_model(model)
        self._kind, self._dataset = kind, dataset
        self._preprocessor = Preprocessor.from_json(saved.preprocessing)
        own = self._preprocessor.kind
        both_arrays = isinstance(kind, LabelledArrays) and isinstance(own, LabelledArrays)
        if type(kind) is not type(own) and not both_arrays:
            raise InputError(
                f"{_KEY} cannot read this data: it was trained on another kind ({saved.info.kind})."
            )
        self._order = _class_order(saved.info, student)

    def write(self, plans: Sequence[PartPlan], folder: Folder) -> None:
        for plan in plans:
            content = io.BytesIO()
            for chunk, masks in plan.divided(self._kind):
                if "train" in masks:
                    with self._saved.running():
                        np.save(content, self._logits(chunk.filter(masks["train"])))
            folder.write(plan.teacher_file, content.getvalue())

    def _logits(self, chunk: Any) -> Array:
        if self._dataset is None:
            batches = self._preprocessor.chunk_batches([chunk], _BATCH, labelled=False)
        else:
            rows = torch.utils.data.Subset(self._dataset, chunk.arrays["index"].tolist())
            batches = self._preprocessor.batches(rows, _BATCH, labelled=False)
        outputs = [self._saved.task.predict(batch) for batch in batches]
        tensors = [each.outputs if isinstance(each, Prediction) else each for each in outputs]
        logits = torch.cat(tensors).float()
        if logits.ndim == 1 or logits.shape[-1] == 1:  # One logit stands for the second class.
            logits = torch.nn.functional.pad(logits.reshape(len(logits), 1), (1, 0))
        if not logits.isfinite().all():
            raise InputError(f"{_KEY} gives logits that are not finite on the training rows.")
        return logits[..., self._order].cpu().numpy()


def _class_order(teacher: DataInfo, student: DataInfo) -> list[int]:
    """Return the index of each of the student's classes among the teacher's."""
    if teacher.problem != "classification" or student.problem != "classification":
        raise InputError(f"{_KEY}: the teacher and the student must both be classifiers.")
    if student.next_token or teacher.next_token:
        raise InputError(f"{_KEY}: next-token prediction cannot be distilled.")
    places = {str(label): place for place, label in enumerate(teacher.classes)}
    unknown = [label for label in student.classes if str(label) not in places]
    if unknown:
        raise InputError(
            f"{_KEY} does not know the class {unknown[0]!r}. Its classes are "
            f"{', '.join(map(repr, teacher.classes[:20]))}."
        )
    return [places[str(label)] for label in student.classes]
