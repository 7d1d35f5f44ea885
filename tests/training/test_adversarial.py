import copy

import pytest
import torch
from safetensors.torch import load_file

import anysize
from anysize.models.heads.maskrcnn.discriminators import DiscriminatorInputs, Discriminators
from anysize.models.targets import InstanceTargets
from anysize.plan.plan import Plan
from anysize.training import run
from anysize.training.update import build_update
from drawn import TINY as TINY_UNET
from drawn import write_discs
from maskrcnn_kit import TINY, example, model_settings, network, nothing, write_boxes
from objects import box, from_masks


def update_of(train=None, **options):
    plan = Plan(
        task="instance",
        labels={"classes": [{"name": "disc", "value": 1}, {"name": "bar", "value": 2}]},
        input={"mean": [0] * 3, "std": [1] * 3},
        model=model_settings(**options),
        train={"adversarial": True, "weight_decay": 0} | (train or {}),
    )
    return build_update(network(**options), plan, torch.device("cpu"))


def part_of(name):
    names = name.removeprefix("head.").split(".")
    return ".".join(names[:2]) if names[0] == "box_branch" else names[0]


def weights(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def differing(first, second):
    return {part_of(name) for name in first if not torch.equal(first[name], second[name])}


def after_one_step(**train):
    update, (images, _, targets) = update_of({"optimizer": "sgd", "lr": 1} | train), example()
    before = weights(getattr(update, "discriminators", update.network))
    torch.manual_seed(0)
    update([(images, targets)], 1)
    return weights(update.network), differing(before, weights(getattr(update, "discriminators", update.network)))


@pytest.mark.parametrize(
    ("judged", "expected"),
    [
        ("mask", {"backbone", "pyramid", "mask_branch"}),
        ("box", {"backbone", "pyramid", "box_branch.hidden", "box_branch.regressor"}),
        ("neither", set()),
    ],
)
def test_each_adversarial_loss_changes_the_weights_that_it_should_and_no_others(judged, expected):
    plain, _ = after_one_step(adversarial=False)
    judging = {f"{name}_weight": float(name == judged) for name in ("mask", "box")}
    trained, discriminators = after_one_step(discriminators=judging)
    assert differing(plain, trained) == expected
    assert discriminators == {judged} - {"neither"}


def evidence_of(model):
    images, _, targets = example()
    _, attempts = model.head.compute_losses_and_rois(model.features(images), images, targets, model.loss)
    return attempts, DiscriminatorInputs.of(attempts, 64)


def test_gradients_reach_the_network_only_through_the_coordinates_and_the_logits():
    attempts, evidence = evidence_of(model := network())
    losses = Discriminators(16, 28, 4, 1, 1).generator_losses(evidence)
    for name, way in (("adversarial_box", attempts.boxes), ("adversarial_mask", attempts.logits)):
        assert torch.autograd.grad(losses[name], way, retain_graph=True)[0].any()
        way.register_hook(torch.zeros_like)
        model.zero_grad()
        losses[name].backward(retain_graph=True)
        assert not any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())


def test_the_discriminators_learn_against_the_network():
    evidence = evidence_of(network())[1].detach()
    judges = Discriminators(16, 28, 4, 1, 1)
    optimiser, before = torch.optim.Adam(judges.parameters(), 0.01), judges.generator_losses(evidence)
    for _ in range(20):
        optimiser.zero_grad()
        sum(judges.discriminator_losses(evidence).values()).backward()
        optimiser.step()
    assert all(loss > before[name] for name, loss in judges.generator_losses(evidence).items())
    assert judges.generator_losses(evidence._replace(masks=evidence.true_masks))["adversarial_mask"] == 0


def test_at_48_the_layers_are_the_published_ones():
    judges = Discriminators(256, 48, 64, 1, 1)
    trunk = [(64, 256, 4, 4), (128, 64, 4, 4), (256, 128, 4, 4), (512, 256, 4, 4)]
    for judge, last in ((judges.mask, (1024, 512, 2, 2)), (judges.box, (1, 512, 3, 3))):
        assert [weight.shape for weight in judge.parameters() if weight.ndim == 4] == [*trunk, last]


@pytest.mark.parametrize(
    ("mask_size", "precision"), [(4, "fp32"), (14, "fp32"), (28, "bf16"), (28, "fp16"), (48, "fp32"), (56, "fp32")]
)
def test_every_mask_size_and_precision_trains_on_one_region_or_none(mask_size, precision):
    update = update_of({"precision": precision}, mask_size=mask_size, mask_regions=1, pooling="max")
    images, _, targets = example()
    before = weights(update.discriminators)
    losses = update([(images, nothing())], 1)
    assert losses["adversarial_mask"] == losses["adversarial_box"] == losses["mask"] == 0
    assert not differing(before, weights(update.discriminators))
    # In fp16, the first steps may only lower the scale.
    for _ in range(8 if precision == "fp16" else 1):
        losses = update([(images, targets), (images, nothing())], 1)
    assert losses["adversarial_mask"] > 0 and losses["adversarial_box"] > 0
    assert differing(before, weights(update.discriminators)) == {"mask", "box"}


def test_mixed_precision_leaves_the_targets_coordinates_exact(monkeypatch):
    update, size, seen = update_of({"precision": "bf16"}), (16, 320), []
    targets = [InstanceTargets.of(from_masks([box(size, 1, 301, 9, 14)]), size)]
    losses = update.losses
    monkeypatch.setattr(update, "losses", lambda *batch: seen.append(batch[1][0].boxes) or losses(*batch))
    update([(torch.randn(1, 3, *size), targets)], 1)
    assert seen[0].tolist() == [[301, 1, 315, 10]]


def test_a_step_that_is_not_finite_changes_nothing():
    update, (images, _, targets) = update_of(), example()
    before = copy.deepcopy(update.state_dict())
    assert update([(images * torch.nan, targets)], 1) is None
    after = {name: tensor for name, tensor in update.state_dict().items() if "num_batches" not in name}
    torch.testing.assert_close(after, {name: before[name] for name in after}, rtol=0, atol=0)


def test_the_checkpoint_holds_both_sides_and_the_model_one(tmp_path):
    data = write_boxes(tmp_path / "data")
    model = anysize.train(data, out=tmp_path / "run", model="maskrcnn-plain", adversarial=True, set=TINY, steps=1)
    assert any(name.startswith("discriminators/optimiser/") for name in run.read_checkpoint(model.folder)[0])
    assert {name.split(".")[0] for name in load_file(model.folder / "weights.safetensors")} == {"backbone", "head"}


def test_another_head_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(anysize.InputError, match=r"unet-plain.*--model maskrcnn"):
        anysize.train(
            write_discs(tmp_path / "data"), out=tmp_path / "run", model="unet-plain", adversarial=True, set=TINY_UNET
        )
