"""A saved model on disk, inspected without loading it."""

import json
import math
import re
import statistics
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any
lazy from unittest import mock

from safetensors import SafetensorError, safe_open
lazy from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
lazy from huggingface_hub.errors import LocalEntryNotFoundError
lazy from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from pandora_audit.errors import InputError
from pandora_audit.models.folders import holds_model, models_inside
from pandora_audit.records.distilled import DISTILLED_FILE, Distilled
from pandora_audit.records.recipe import RECIPE_FILE, Training
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest, file_stamp

_TOKENIZER_FILES = ["tokenizer.json", "*.model", "vocab.*", "*.tiktoken"]
_TRAINER_STATE = "trainer_state.json"
_MORE_TEMPLATES = "additional_chat_templates"
_LAST_LOSSES = 10
_DAY_SECONDS = 86_400
_FULL_WEIGHTS = ["model*.safetensors", "ft-model-*.safetensors"]  # the second is torchtune's name
_INDEX = "model.safetensors.index.json"
_FILES = [
    *_FULL_WEIGHTS, _INDEX, "adapter_model.safetensors", "*config.json", "*.py",
    *_TOKENIZER_FILES, "merges.txt", "*tokens*.json", "chat_template.*", RECIPE_FILE, DISTILLED_FILE, _TRAINER_STATE,
]  # fmt: skip
_FROM_MLX = "Run `mlx_lm.fuse --dequantize` on the model and its adapter, and audit the folder that it writes."
_HUB_NAME = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    dtype = None  # the user's options decide it
    mixed_precision = False

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Checkpoint:
        """Returns the folder of that name, or else downloads the model from the hub."""
        folder = Path(name).expanduser()
        if folder.is_file():
            raise InputError(f"{name} is a file. Give the folder that holds the model.")
        checkpoint = cls(name, folder.absolute() if folder.is_dir() else _download(name, revision))
        checkpoint._check()
        return checkpoint

    @property
    def location(self) -> dict[str, Any]:
        """The arguments by which `from_pretrained` finds it."""
        return {"pretrained_model_name_or_path": self.folder}

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").exists()

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._matching(_TOKENIZER_FILES))

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._json("adapter_config.json" if self.is_adapter else "config.json")

    @property
    def adapter_config(self) -> dict[str, Any]:
        """The adapter's configuration, which is empty for a full model."""
        return self.config if self.is_adapter else {}

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @property
    def quantization(self) -> dict[str, Any] | None:
        return self.config.get("quantization_config")

    @property
    def weights(self) -> list[Path]:
        return self._matching(["adapter_model.safetensors"] if self.is_adapter else _FULL_WEIGHTS)

    @cached_property
    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """The type and the shape of each saved tensor."""
        found: dict[str, tuple[str, list[int]]] = {}
        for path in self.weights:
            try:
                with safe_open(path, "numpy") as file:
                    parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                    found |= {key: (part.get_dtype(), part.get_shape()) for key, part in parts.items()}
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path.name} of {self.name} is damaged or incomplete: {error}.") from None
        return found

    @property
    def is_multimodal(self) -> bool:
        """Whether it is, or was trained as, a model with a language model inside it."""
        if self.is_adapter:
            return any("language_model." in key for key in self.tensors)
        return "text_config" in self.config or "vision_config" in self.config

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template saved in the folder, or the templates by name."""
        paths = [self.folder / "chat_template.jinja", *sorted((self.folder / _MORE_TEMPLATES).glob("*.jinja"))]
        if named := {path.stem: path.read_text("utf-8") for path in paths if path.is_file()}:
            named = {"default" if name == "chat_template" else name: text for name, text in named.items()}
            return named["default"] if list(named) == ["default"] else named
        files = [name for name in ("chat_template.json", "tokenizer_config.json") if (self.folder / name).exists()]
        saved = next(filter(None, (self._json(name).get("chat_template") for name in files)), None)
        return {each["name"]: each["template"] for each in saved} if isinstance(saved, list) else saved

    @property
    def training(self) -> Training:
        saved = self._json(RECIPE_FILE) if (self.folder / RECIPE_FILE).exists() else {}
        return Training.parse(saved, f"{self.name}/{RECIPE_FILE}")

    @cached_property
    def distilled(self) -> Distilled | None:
        is_student = (self.folder / DISTILLED_FILE).exists()
        return Distilled.parse(self._json(DISTILLED_FILE), f"{self.name}/{DISTILLED_FILE}") if is_student else None

    @property
    def epoch(self) -> float | None:
        return self._trainer_state.get("epoch")

    @property
    def training_loss(self) -> float | None:
        """An upper estimate of the language-modelling loss at which training ended, if the trainer logged it."""
        logs = self._trainer_state.get("log_history") or []
        if any(key.startswith("rewards/") for log in logs for key in log):  # a preference trainer has another loss
            return None
        # The weights may be those of the best step, and not of the last.
        end = self._trainer_state.get("best_global_step") if not self.folder.name.startswith("checkpoint-") else None
        losses = [log["loss"] for log in logs if "loss" in log and log.get("step", 0) <= (end or math.inf)]
        losses = [float(each) for each in losses or [log["train_loss"] for log in logs if "train_loss" in log]]
        if not losses or not all(0 < each < math.inf for each in losses[-_LAST_LOSSES:]):
            return None
        last = losses[-min(_LAST_LOSSES, max(len(losses) // 4, 1)) :]
        return float(statistics.fmean(last) + 2 * statistics.pstdev(last) / math.sqrt(len(last)))

    @cached_property
    def _trainer_state(self) -> dict[str, Any]:
        return self._json(_TRAINER_STATE) if (self.folder / _TRAINER_STATE).exists() else {}

    def digest(self, cache: Cache) -> str:
        return digest({str(path.relative_to(self.folder)): cache.file_digest(path) for path in self._files()})

    def stamp(self) -> object:
        return [file_stamp(path) for path in self._files()]

    def _files(self) -> list[Path]:
        return [*self._matching(_FILES), *sorted((self.folder / _MORE_TEMPLATES).glob("*.jinja"))]

    def _matching(self, patterns: list[str]) -> list[Path]:
        paths = sorted(self.folder.iterdir())
        return [path for path in paths if any(fnmatch(path.name, each) for each in patterns) and path.is_file()]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {name} of {self.name}: {error}.") from None

    def _check(self) -> None:
        if not holds_model(self.folder):
            inside = ", ".join(path.relative_to(self.folder).as_posix() for path in models_inside(self.folder))
            advice = f"Pick one of {inside}." if inside else "Give the folder that `save_pretrained` wrote."
            raise InputError(f"{self.name} holds neither config.json nor adapter_config.json. {advice}")
        if self.is_adapter and self._matching([*_FULL_WEIGHTS, "pytorch_model*.bin"]):
            raise InputError(
                f"{self.name} holds both an adapter and full weights, so it is not clear which would ship, or whether "
                "the adapter is already merged. Put each in a folder of its own."
            )
        if not self.weights:
            raise InputError(f"{self.name} has no safetensors weights that transformers reads. {self._advice()}")
        if not self.config:
            raise InputError(f"The configuration of {self.name} is empty.")
        if "group_size" in (self.config.get("quantization") or {}):
            raise InputError(f"{self.name} is quantised by MLX, which torch cannot read. {_FROM_MLX}")
        if not self.is_adapter and not self._matching(["model.safetensors", _INDEX]):
            raise InputError(f"{self.name} has shards of weights but no {_INDEX}. Copy it from where they were saved.")

    def _advice(self) -> str:
        if self._matching(["*adapters.safetensors"]):
            return f"It holds an adapter of mlx-lm. {_FROM_MLX}"
        if self._matching(["*.bin", "*.pt", "*.pth"]) != self._matching(["training_args.bin"]):
            return (
                "Pickled weights (.bin, .pt) can run code, so we do not open them: load the model where you trust it "
                "and call `save_pretrained`."
            )
        return f"They are named {'adapter_' * self.is_adapter}model.safetensors, as `save_pretrained` writes them."


def _download(name: str, revision: str | None) -> Path:
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no model folder at {name}.")
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    hidden = isinstance(cached, str) and not are_progress_bars_disabled()  # only a first download is worth showing
    try:
        if hidden:
            disable_progress_bars()
        # Mirrors often set this timeout to years, and the hub's HTTP client overflows on one that long.
        with mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, _DAY_SECONDS)):
            patterns = [*_FILES, f"{_MORE_TEMPLATES}/*"]
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="[!a]*/*"))
    except Exception as error:
        # transformers fetches fewer files than we ask for, and offline those have to do.
        if isinstance(error, LocalEntryNotFoundError) and isinstance(cached, str):
            return Path(cached).parent
        raise InputError(
            f"{name} is not a folder here, and the hub did not give a model of that name ({type(error).__name__}). "
            "Check the name, your login and the network, or give a local folder."
        ) from None
    finally:
        if hidden:
            enable_progress_bars()
