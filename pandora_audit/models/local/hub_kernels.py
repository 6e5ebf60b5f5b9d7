"""transformers and bitsandbytes fetch compiled kernels from the hub and run them, whatever `trust_remote_code` says."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from transformers.integrations import hub_kernels

from pandora_audit.errors import InputError


@contextmanager
def hub_kernels_refused() -> Iterator[None]:
    """Makes each such fetch fail. bitsandbytes then uses its own kernels, and does not ask again."""

    def refuse(name: object, *_: Any, **__: Any) -> None:
        raise InputError(
            f"The model wants to download and run the kernel {name}. Audit its weights before quantisation, or set "
            "`model.trust_remote_code = true` to allow that."
        )

    with ExitStack() as stack:
        if find_spec("kernels"):
            kernels = import_module("kernels")
            stack.enter_context(mock.patch.object(kernels, "get_kernel", refuse))
            stack.enter_context(mock.patch.object(kernels.LayerRepository, "load", refuse))
            stack.enter_context(mock.patch.object(hub_kernels, "get_kernel_hub", refuse, create=True))
            stack.enter_context(mock.patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True))
        yield
