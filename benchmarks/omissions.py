"""Leaves each part of a pretrained model unloaded in turn, and checks that it is named.

python -m benchmarks.omissions [MODEL ...]

It downloads the models from Hugging Face.
"""

import copy
import re
import sys
import warnings
from collections import Counter

import torch
import transformers
from tabulate import tabulate

import initaudit

#: With the class that puts a new head on each.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "distilbert/distilgpt2": "AutoModelForTokenClassification",
    "google-t5/t5-small": "AutoModelForQuestionAnswering",
    "facebook/dinov2-small": "AutoModelForImageClassification",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "facebook/wav2vec2-base-960h": "AutoModelForAudioClassification",
}
SHAPES = {"pixel_values": (3, 112, 112), "input_values": (8000,), "input_features": (80, 3000)}


def example(model):
    main, tokens = model.main_input_name, torch.randint(5, 1000, (2, 12))
    inputs = {main: torch.randn(2, *SHAPES[main]) if main in SHAPES else tokens}
    return inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def parts(model):
    """The top-level modules, their children, and all norms. A pooler is a head."""
    state = model.state_dict(keep_vars=True)
    keys = [key for key, x in state.items() if "pooler" not in key and x.is_floating_point()]
    found = {"norms": {key for key in keys if re.search(r"(?i)norm|\bln_", key)}}
    for key in keys:
        for depth in (1, 2):
            if len(words := key.split(".")) > depth:
                found.setdefault(".".join(words[:depth]), set()).add(key)
    # A tied tensor is loaded under any of its names.
    tied = {name: {id(state[key]) for key in own} for name, own in found.items()}
    whole = {
        frozenset(k for k in keys if id(state[k]) in ids): name
        for name, ids in reversed(tied.items())
    }
    return {name: own for own, name in whole.items() if own}


def blamed(report):
    return {name for one in report.findings if one.severity != "note" for name in one.tensors}


def score(name):
    trained, counts = transformers.AutoModel.from_pretrained(name), Counter[str]()
    fresh, inputs = transformers.AutoModel.from_config(trained.config), example(trained)
    for part, keys in parts(trained).items():
        model = copy.deepcopy(trained)
        lost = {key: value for key, value in fresh.state_dict().items() if key in keys}
        if all(value.allclose(trained.state_dict()[key], atol=1e-3) for key, value in lost.items()):
            continue  # a fixed table
        model.load_state_dict(lost, strict=False)
        keys |= {key.replace("parametrizations.weight.original1", "weight") for key in keys}
        for route, subject in (("live", model), ("state dict", model.state_dict())):
            named = blamed(initaudit.audit(subject, inputs if route == "live" else None))
            counts.update({"Omissions": route == "live", f"Named, {route}": bool(named & keys)})
            counts["Loaded, and blamed"] += len(named - keys)
            if named - keys or not named:
                print(name, part, route, sorted(named - keys)[:3] or "missed", file=sys.stderr)
    options = {"num_labels": 2, "ignore_mismatched_sizes": True}
    model = getattr(transformers, MODELS.get(name, "AutoModel")).from_pretrained(name, **options)
    passes = initaudit.audit(model, inputs).ok and initaudit.audit(model.state_dict()).ok
    return {"Model": name, **counts, "Passes with a new head": passes}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(tabulate([score(name) for name in sys.argv[1:] or MODELS], "keys", "github"))
