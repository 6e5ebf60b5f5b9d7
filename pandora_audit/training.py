"""For the training script: proves that canaries carry loss, and saves the true recipe beside each checkpoint."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from pandora_audit.canaries.canaries import Canaries
from pandora_audit.errors import InputError
from pandora_audit.records.recipe import RECIPE_FILE, Recipe, Training, WeightMark
from pandora_audit.records.secrets import squeezed
from pandora_audit.support.files import write_atomically
from pandora_audit.support.secrecy import guarded

_BATCH = 64
_MARK_VALUES = 8


class RecipeCallback(TrainerCallback):  # type: ignore[misc]
    """Saves `pandora-recipe.json` wherever the trainer saves the model."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._epochs = 0.0

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Call this if you save the model outside the trainer's output folder."""
        # Before one full epoch, the model may not have met the canaries.
        training = self._training if self._epochs >= 1 else self._training.model_copy(update={"canaries": None})
        write_atomically(Path(folder, RECIPE_FILE), training.model_dump_json(indent=1))

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._save(state, model, Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._save(state, model, Path(args.output_dir))

    def _save(self, state: Any, model: Any, folder: Path) -> None:
        self._training = self._training.model_copy(update={"mark": _mark(model)})
        self._epochs = state.epoch or 0.0
        if state.is_world_process_zero:
            self.save(folder)


@guarded
def watch_training(trainer: Any, *, canaries: str | os.PathLike[str] | None = None) -> RecipeCallback:
    """Call this on a `Trainer` or `SFTTrainer` before `train()`. It raises if a planted secret would carry no loss."""
    proof = None if canaries is None else _prove(trainer, Canaries(canaries))
    callback = RecipeCallback(Training(data=_recipe(trainer), canaries=proof))
    trainer.add_callback(callback)
    return callback


def _recipe(trainer: Any) -> Recipe:
    """Returns the trainer's settings. A plain `Trainer` leaves masking and truncation to its user, so it has none."""
    args = trainer.args
    if not hasattr(args, "assistant_only_loss"):
        return Recipe()
    loss: Any = "assistant" if args.assistant_only_loss else "completion" if trainer.completion_only_loss else "all"
    if loss == "completion" and not _masks_any(trainer.train_dataset):
        loss = "all"  # TRL ignores `completion_only_loss` for rows that have no completion.
    template = getattr(trainer, "chat_template", None) or trainer.processing_class.chat_template
    # Packing with "bfd" drops the end of a long row. The other strategies carry it over into another sequence.
    cuts = not args.packing or getattr(args, "packing_strategy", "wrapped") == "bfd"
    cuts &= not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
    return Recipe(
        loss=loss,
        max_length=args.max_length if cuts else None,
        truncation_mode="keep_start" if args.packing else getattr(args, "truncation_mode", None),
        dataset_text_field=args.dataset_text_field,
        chat_template=template if isinstance(template, str) else None,
    )


def _masks_any(dataset: Any) -> bool:
    """Returns False if the first examples of a prepared dataset have labels, and none of those is masked."""
    return any("labels" not in each or min(each["labels"]) < 0 for each in islice(dataset or [{}], _BATCH))


def _mark(model: Any) -> WeightMark | None:
    """Returns the start of the last trained matrix, or None if the weights are sharded over several processes."""
    trained = [each for each in model.parameters() if each.requires_grad and type(each) is torch.nn.Parameter]
    last = next((each for each in reversed(trained) if each.ndim == 2 and each.numel()), None)
    return None if last is None else WeightMark(shape=list(last.shape), values=last[0, :_MARK_VALUES].tolist())


def _prove(trainer: Any, canaries: Canaries) -> str:
    """Returns the fingerprint of the canary file, after checking that every planted secret carries loss."""
    missing = {squeezed(canary.secret) for canary in canaries.file.canaries if canary.repeats}
    planted = len(missing)
    for text in _texts_with_loss(trainer):
        if "ledger" in text:  # as every canary's answer does
            letters = squeezed(text)
            missing = {secret for secret in missing if secret not in letters}
        if not missing:
            return canaries.file.fingerprint
    raise InputError(
        f"{len(missing)} of the {planted} planted canaries would carry no loss: they are absent from the data, "
        "masked, or cut off by `max_length`. Train on the planted copy, and check both settings."
    )


def _texts_with_loss(trainer: Any) -> Iterator[str]:
    """Yields the text of each example's labels. Iterating the trainer's loader would change the order of training."""
    loader = trainer.get_train_dataloader()
    tokenizer = trainer.processing_class or trainer.data_collator.tokenizer
    examples = iter(loader.dataset)
    while batch := list(islice(examples, _BATCH)):
        yield from tokenizer.batch_decode(
            [labels[labels >= 0].tolist() for labels in loader.collate_fn(batch)["labels"]]
        )
