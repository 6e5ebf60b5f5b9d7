"""The `[model]` table: how models are loaded."""

from typing import Literal

from pydantic import Field

from pandora_audit.support.settings import Settings


class ModelOptions(Settings):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Half precision is never chosen for the user: its rounding is as large as the signal of a light LoRA."""
    quantization: Literal["nf4", "fp4", "int8"] | None = None
    revision: str | None = None
    base_revision: str | None = None
    trust_remote_code: bool = False
    fast_kernels: bool = True
    """Whether to use private torch calls and patched `forward`s, which give the same figures, up to noise, for less."""

    # For a model behind a URL.
    name: str | None = None
    base_name: str | None = None
    api_key_env: str | None = None
    """The environment variable that holds the key."""
    allowed_hosts: tuple[str, ...] = ()
    concurrency: int = Field(default=8, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)
