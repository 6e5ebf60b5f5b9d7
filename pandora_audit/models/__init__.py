"""What a model can do (`interface`), the kinds of model that do it, and the evidence that they give."""
