"""Each kind of adapter, made by the real peft: live, as a state dict and as a saved folder."""

import peft
import pytest
import torch

import initaudit
from tests.fine_tuning.models import TOKENS, bert, failing

#: Each with the setting that makes its start random.
KINDS = {
    "lora": (peft.LoraConfig, {}, "init_lora_weights"),
    "dora": (peft.LoraConfig, {"use_dora": True}, "init_lora_weights"),
    "adalora": (peft.AdaLoraConfig, {"total_step": 99}, "init_lora_weights"),
    "pissa": (peft.LoraConfig, {"init_lora_weights": "pissa"}, None),
    "olora": (peft.LoraConfig, {"init_lora_weights": "olora"}, None),
    "loha": (peft.LoHaConfig, {}, "init_weights"),
    "lokr": (peft.LoKrConfig, {}, "init_weights"),
    "ia3": (peft.IA3Config, {"feedforward_modules": []}, "init_ia3_weights"),
}


def adapted(kind, **more):
    torch.manual_seed(0)
    config, settings, _ = KINDS[kind]
    return peft.get_peft_model(
        bert(), config(target_modules=["query", "value"], **settings | more)
    ).eval()


def verdicts(model, folder):
    model.save_pretrained(folder)
    reports = (
        initaudit.audit(model, (TOKENS,)),
        *map(initaudit.audit, (model.state_dict(), folder)),
    )
    return [set(failing(report)) for report in reports]


def changes_the_output(model):
    return not torch.allclose(model(TOKENS)[0], bert()(TOKENS)[0], atol=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_default_adapter_passes_before_and_after_training(kind, tmp_path):
    model = adapted(kind)
    assert not changes_the_output(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    for steps in (0, 1, 5):
        for _ in range(steps):
            optimizer.zero_grad()
            (model(TOKENS)[0][..., 0] - 1).square().mean().backward()
            optimizer.step()
        assert verdicts(model, tmp_path) == [set()] * 3


@pytest.mark.parametrize("kind", [kind for kind, entry in KINDS.items() if entry[2]])
def test_a_random_adapter_fails_and_is_repaired_on_the_users_word(kind, tmp_path):
    model = adapted(kind, **{KINDS[kind][2]: False})
    assert changes_the_output(model)
    assert verdicts(model, tmp_path) == [{"active-adapter"}] * 3
    assert not initaudit.reinitialize(model, (TOKENS,)).changes
    if kind != "dora":  # its magnitudes were taken with the random update in
        assert initaudit.reinitialize(
            model, (TOKENS,), fresh=[k for k, p in model.named_parameters() if p.requires_grad]
        ).ok
        assert not changes_the_output(model)


@pytest.mark.parametrize("kind", ["lora", "adalora", "loha", "lokr"])
def test_an_adapter_of_zeros_cannot_learn(kind, tmp_path):
    model = adapted(kind)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.zero_()
    assert verdicts(model, tmp_path) == [{"blocked-gradient"}] * 3


def test_magnitudes_of_one_are_named_and_not_drawn(tmp_path):
    model = adapted("dora")
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data.fill_(1)
    assert changes_the_output(model)
    assert verdicts(model, tmp_path) == [{"active-adapter"}] * 3
    assert not initaudit.audit(tmp_path / "adapter_model.safetensors").findings[0].suggestion
