"""How a GGUF model is quantised, in words that a file and a server can both give."""

_FEWEST_FLOAT_BITS = 15


def gguf_scheme(bits_a_weight: float | None) -> str | None:
    """Returns None for weights in 16 or 32 bits. Each mix of block types has an average of its own."""
    return (
        f"GGUF at {bits_a_weight:.3f} bits a weight" if bits_a_weight and bits_a_weight < _FEWEST_FLOAT_BITS else None
    )
