"""Recognizes the names of a dataset's splits, such as seg_train and valX."""

import re

TRAIN = ("train", "training")
# In the order of preference.
HELD_OUT = ("validation", "val", "valid", "validate", "dev", "eval", "test", "testing")


def parse(name: str) -> tuple[str, str]:
    """Returns the word for a split in a name, or "", and the rest of it in lower case."""
    words = [
        each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+", name)
    ]
    for index, word in enumerate(words):
        if found := re.fullmatch(rf"([xy]?)({'|'.join(TRAIN + HELD_OUT)})([xy]?|set|data)", word):
            return found[2], "".join([*words[:index], found[1], found[3], *words[index + 1 :]])
    return "", "".join(words)
