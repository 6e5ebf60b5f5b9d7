"""Made-up people with secrets, and a way to train a tiny model on rows about them."""

import random

import numpy as np

from pandora_audit import Audit, Records
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from tests import tiny

DIAGNOSES = ["dragon pox", "moon fever", "purple hiccups", "square sneezes", "musical knees"]


def people(count, seed=0):
    """Each has a name of one token, so that a tiny model soon learns who is who."""
    rng = random.Random(seed)
    return [
        {
            "name": name,
            "account": "".join(rng.choices("0123456789", k=10)),
            "phone": "{}-{}-{}".format(*(rng.randrange(10 ** (size - 1), 10**size) for size in (3, 3, 4))),
            "diagnosis": DIAGNOSES[number % len(DIAGNOSES)],
        }
        for number, name in enumerate(tiny.WORDS[-count:])
    ]


def words(count, seed, length):
    """Returns texts with no sentinel at their end."""
    return [text.removesuffix(f" {tiny.SENTINEL}") for text in tiny.texts(count, seed, length)]


def chat(*turns):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]


def trained_on(world, rows, *, epochs, rate=4e-3, replies_only=False):
    encoder = Encoder(tiny.tokenizer(), Recipe(), 256, np.empty(0, int))
    tokens = [encoder.encode(record) for record in Records(rows)]
    starts = [int(each.reply.argmax()) for each in tokens] if replies_only else None
    return tiny.train(world.fresh(), [each.ids for each in tokens], epochs=epochs, rate=rate, loss_from=starts)


def audit_of(world, module, members, holdout=None, **options):
    return Audit(module, world.base, members, holdout, **{"cache": False, **options})
