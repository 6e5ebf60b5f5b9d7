"""Checks that a base is the model that an adapter was trained on."""

from dataclasses import replace
from pathlib import Path

from pandora_audit.errors import InputError
from pandora_audit.models.folders import model_at
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.gguf_file import GgufFile
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
lazy from pandora_audit.models.local import updates
lazy from pandora_audit.models.local.loaded import Loaded


def verify_base(spec: ModelSpec, cache: Cache) -> bool:
    """Raises if the base has other weights than the one that the adapter names. Returns False if that is not found."""
    name, given = spec.source.adapter_config.get("base_model_name_or_path"), spec.base
    if given is None or not spec.source.adapter_config or name == given.name:
        return True
    if not name:
        return False
    try:
        revision = spec.options.base_revision or spec.source.adapter_config.get("revision")
        named = Checkpoint.find(model_at(name, Path()), revision)
    except InputError:
        return False
    if named.is_adapter or isinstance(given.source, GgufFile):  # it was saved over its base, or cannot be compared
        return False
    ours, theirs = given.source.digest(cache), named.digest(cache)
    key = f"results/{digest('same weights', ours, theirs)}"
    if ours != theirs and not cache.remember(key, lambda: b"yes" * _same_weights(given, named)):
        raise InputError(
            f"The adapter {spec.name} was trained on {name}, but the base is {given.name}, which has other weights. "
            "On the wrong base an adapter is another model, and hides its leaks. Remove `base`, or set `reference` to "
            "compare with another model. If the adapter names the wrong one, correct its `base_model_name_or_path`."
        )
    return True


def _same_weights(given: ModelSpec, named: Checkpoint) -> bool:
    """Returns whether the two are equal once both are held as coarsely as either of them is stored."""
    sources = (given.source, named)
    dtype = next((each.stored_dtype for each in sources if each.stored_dtype in ("bfloat16", "float16")), "float32")
    options = given.options.model_copy(update={"dtype": dtype, "quantization": None})
    quantized_as = next((each for each in sources if each.quantization), None)
    coarse = ModelSpec(named, options, quantized_as=quantized_as, text_only=given.text_only)

    def sketches(spec: ModelSpec) -> updates.Sketches:
        return updates.sketch_weights(Loaded.of(spec).network, rank=1)

    ours, theirs = (sketches(replace(coarse, source=each)) for each in sources)
    # bitsandbytes rounds the scales of a live model that has run on a CPU.
    tolerance = 1e-2 if isinstance(given.source, Live) and given.source.quantization else updates.ROUNDING
    return not updates.count_changed(ours, theirs, tolerance) and not updates.count_changed(theirs, ours, tolerance)
