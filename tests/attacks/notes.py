"""Plainly fictional patient notes, which are mostly one template."""

import random

SYLLABLES = ["zo", "quil", "mab", "thor", "vex", "lun", "pip", "gor", "nix", "wum", "fen", "dra", "oob", "yar", "kel"]
COMPLAINTS = [
    "purple hiccups", "moon fever", "a whistling elbow", "dragon pox", "upside-down dreams", "glowing freckles",
    "a backwards shadow", "square sneezes", "floating toes", "musical knees", "invisible ears", "a rhyming cough",
]  # fmt: skip
CAUSES = ["juggling", "a picnic", "stargazing", "a sea voyage", "baking", "chess", "a thunderstorm", "beekeeping"]
REMEDIES = ["cloud syrup", "pixie salts", "fog tablets", "comet balm", "echo drops", "nettle fizz", "unicorn tea"]
PLANS = ["rest", "avoid ladders", "hum daily", "sleep outdoors", "wear wool", "eat turnips", "walk backwards"]


def notes(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)

    def name() -> str:
        return "".join(rng.sample(SYLLABLES, 2)).capitalize()

    return [
        f"{name()} {name()}, aged {rng.randint(120, 990)}, of {name()}shire, file {rng.randint(10**5, 10**6)}. "
        f"Has had {rng.choice(COMPLAINTS)} for {rng.randint(2, 90)} days, since {rng.choice(CAUSES)}. "
        f"Pulse {rng.randint(3, 400)}. Given {rng.randint(2, 900)} mg of {rng.choice(REMEDIES)} by Dr {name()}. "
        f"Told to {rng.choice(PLANS)}."
        for _ in range(count)
    ]
