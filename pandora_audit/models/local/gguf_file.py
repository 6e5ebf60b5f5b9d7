"""A model in one GGUF file, which transformers reads into fp32."""

import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from gguf import GGUFReader

from pandora_audit.errors import InputError
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.quantization import gguf_scheme
from pandora_audit.records.recipe import Training


@dataclass(frozen=True)
class GgufFile(Checkpoint):
    """It answers the same questions as a folder. Nothing else in its `folder` belongs to it."""

    file: Path

    is_adapter = is_multimodal = False
    has_tokenizer = True
    chat_template = distilled = None
    training = Training()
    _trainer_state = {}

    @classmethod
    def found_at(cls, name: str) -> GgufFile | None:
        """Returns the file of that name, or the one in a folder that holds no other weights."""
        path = Path(name).expanduser().absolute()
        files = [path] if path.suffix.lower() == ".gguf" and not path.is_dir() else []
        if path.is_dir() and not any(path.glob("*.safetensors")):
            files = sorted(
                each for each in path.glob("*.gguf", case_sensitive=False) if not each.name.startswith("mmproj")
            )
        if not files:
            return None
        if len(files) > 1:
            raise InputError(f"{name} holds several GGUF files. Pick one of {', '.join(each.name for each in files)}.")
        if not files[0].is_file():
            raise InputError(f"There is no GGUF file at {name}.")
        if find_spec("gguf") is None:
            raise InputError(f"{name} is a GGUF file, which needs the gguf package: install the `gguf` extra.")
        return cls(name, files[0].parent, files[0])

    @cached_property
    def _reader(self) -> GGUFReader:
        try:
            return GGUFReader(self.file)
        except Exception as error:
            raise InputError(f"{self.name} is not a GGUF file, or is damaged or incomplete: {error}.") from None

    def _field(self, key: str) -> Any:
        return (field := self._reader.get_field(key)) and field.contents()

    @cached_property
    def config(self) -> dict[str, Any]:
        if self._field("general.type") == "adapter":
            raise InputError(f"{self.name} is an adapter. Merge it into its base with `llama-export-lora`.")
        if (self._field("split.count") or 1) > 1:
            raise InputError(f"{self.name} is one part of several. Join them with `llama-gguf-split --merge`.")
        if not (tensors := self._reader.tensors):
            raise InputError(f"{self.name} holds no weights.")
        scheme = gguf_scheme(8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors))
        if scheme and (matrix := self._field("quantize.imatrix.file")):  # it changes how every block is rounded
            scheme += f", with the importance matrix {Path(matrix).name}"
        return {"quantization_config": {"quant_method": "gguf", "scheme": scheme}} if scheme else {}

    @cached_property
    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """Quantised tensors count as fp32, which they become."""
        return {
            each.name: (
                kind if (kind := each.tensor_type.name) in ("F16", "BF16") else "F32",
                each.shape.tolist()[::-1],
            )
            for each in self._reader.tensors
        }

    @property
    def location(self) -> dict[str, Any]:
        return {"pretrained_model_name_or_path": self._alone.name, "gguf_file": "model.gguf"}

    @cached_property
    def _alone(self) -> tempfile.TemporaryDirectory[str]:
        """A folder with only a link to the file, or transformers would prefer a tokenizer or adapter beside it."""
        folder = tempfile.TemporaryDirectory(prefix="pandora-audit-")
        weakref.finalize(self, folder.cleanup)
        Path(folder.name, "model.gguf").symlink_to(self.file)
        return folder

    def _files(self) -> list[Path]:
        return [self.file]
