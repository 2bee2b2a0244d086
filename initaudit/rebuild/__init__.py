"""The most plausible graph of a model whose source has only names, shapes and perhaps classes.

``tree`` nests the keys, ``leaves``, ``groups`` and ``order`` say what each module is and when it
runs, and ``structure`` emits them. What a name means is in ``names``. Every choice between two
readings goes through ``Guesses.holds``, so that it can be shown, and made the other way.
"""
