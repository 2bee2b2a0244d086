"""What a start costs a small model on a task that is not easy, and what is left after a repair.

python -m benchmarks.language [tuning] [llama] [gpt2] [vit]

The text is Python's own manual, byte by byte, and the images are noisy, shifted digits. A start's
cost is its mean loss over two runs, less that of the library's own init. The thresholds were set on
the ``TUNING`` starts alone.
"""

import copy
import sys
from functools import cache
from pydoc_data.topics import topics

import torch
import transformers
from tabulate import tabulate
from torch import nn

import initaudit
from tests.corpus.trained import digits

WIDTHS, DEPTH, LENGTH, STEPS = (64, 128), 4, 64, 400
#: A seed and a learning rate.
RUNS = ((0, 1e-3), (1, 3e-3))
COSTLY, CLOSE = 0.35, 0.1


@cache
def data(kind):
    """The batches to train on, and the one that is held out."""
    random = torch.Generator().manual_seed(0)
    if kind == "vit":
        pixels, labels = digits()
        images = torch.cat([pixels.view(-1, 1, 8, 8).roll(step, 3) for step in (-1, 0, 1)])
        images = (images + 0.5 * torch.randn(images.shape, generator=random)) / 1.1
        whole, rows = {"pixel_values": images, "labels": labels.repeat(3)}, 24
        held = torch.arange(len(images)) % len(labels) % 8 == 0
    else:
        text = torch.tensor(list("".join(topics.values()).encode()))
        windows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
        whole, rows = {"input_ids": windows, "labels": windows}, 12
        held = torch.arange(len(windows)) % 40 == 0
    seen = (~held).nonzero()[:, 0]
    picks = seen[torch.randint(len(seen), (STEPS, rows), generator=random)]
    return [{key: x[at] for key, x in whole.items()} for at in (*picks, held)]


def build(kind, width):
    size = {"hidden_size": width, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
    size["intermediate_size"] = 3 * width
    if kind == "vit":
        images = {"image_size": 8, "patch_size": 2, "num_channels": 1, "num_labels": 10}
        return transformers.ViTForImageClassification(transformers.ViTConfig(**size, **images))
    size |= {"vocab_size": 256, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    size |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if kind == "gpt2" else {}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=LENGTH, **size)
    return transformers.AutoModelForCausalLM.from_config(config)


def each(parts, write, matrices=True):
    def change(model):
        for name, weight in model.named_parameters():
            fits = (weight.ndim > 1) == matrices and name.endswith("weight")
            if fits and any(part in name for part in parts.split()):
                write(weight.data)

    return change


def drawn(parts, std):
    return each(parts, lambda weight: weight.normal_(std=std))


def gains(value):
    return each("norm ln_", lambda gain: gain.fill_(value), matrices=False)


ATTENTION, ENDS = "q_proj k_proj c_attn query key", "o_proj down_proj c_proj output.dense fc2"
TUNING = {
    **{f"all at {std}": drawn("weight", std) for std in (0.0005, 0.005, 0.05, 0.1, 0.2, 1)},
    "attention inputs at 0.4": drawn(ATTENTION, 0.4),
    "branch ends at 0.5": drawn(ENDS, 0.5),
    "uniform on 0 to 0.05": each("weight", lambda weight: weight.uniform_(0, 0.05)),
    "gains of 0.05": gains(0.05),
}
ORDINARY = {"all at 0.03": drawn("weight", 0.03), "xavier": each("weight", nn.init.xavier_uniform_)}
UNSEEN = ORDINARY | {
    **{f"all at {std}": drawn("weight", std) for std in (0.0001, 0.002, 0.4)},
    "attention inputs at 0.8": drawn(ATTENTION, 0.8),
    "feed-forward at 0.0002": drawn("mlp intermediate", 0.0002),
    "gains of 0.01": gains(0.01),
    "gains of 20": gains(20),
}


def trained_loss(model, kind, rate):
    model, (*batches, held) = copy.deepcopy(model).train(), data(kind)
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 40, 1.05 - step / STEPS)
    )
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return model(**held).loss.item()


def example(kind):
    return {key: x for key, x in data(kind)[0].items() if key != "labels"}


def started(kind, width, change):
    for seed, _ in RUNS:
        torch.manual_seed(seed)
        change(model := build(kind, width))
        yield model


def mean_loss(models, kind):
    pairs = zip(models, RUNS, strict=True)
    return sum(trained_loss(model, kind, rate) for model, (_, rate) in pairs) / len(RUNS)


def rows(kind, width, starts):
    reference = mean_loss(started(kind, width, lambda _: None), kind)
    for name, change in starts.items():
        models = list(started(kind, width, change))
        findings = initaudit.audit(models[0], example(kind)).findings
        rules = " ".join(one.rule for one in findings if one.severity != "note")
        cost, left = mean_loss(models, kind) - reference, None
        if rules:
            for model in models:
                initaudit.reinitialize(model, example(kind))
            left = mean_loss(models, kind) - reference
        print(kind, width, name, rules, f"{cost:.3f}", left, sep=",", file=sys.stderr, flush=True)
        yield kind, width, name, rules, cost, left


def main(*words):
    starts = TUNING if "tuning" in words else UNSEEN
    kinds = [word for word in words if word != "tuning"] or ["llama", "gpt2", "vit"]
    found = [row for kind in kinds for width in WIDTHS for row in rows(kind, width, starts)]
    headers = ("Model", "Width", "Start", "Stopped by", "Cost", "After auto")
    print(tabulate(found, headers, "github", floatfmt=".2f"))
    costly = [row for row in found if row[4] > COSTLY]
    repaired = [row[5] for row in found if row[3]]
    print(f"\nStopped: {sum(bool(row[3]) for row in costly)} of {len(costly)} costly starts")
    print(f"Ordinary starts stopped: {sum(bool(row[3]) for row in found if row[2] in ORDINARY)}")
    print(
        f"Close to the reference after auto: {sum(x < CLOSE for x in repaired)} of {len(repaired)}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    main(*sys.argv[1:])
