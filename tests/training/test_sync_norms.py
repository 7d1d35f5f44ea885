"""SyncBatchNorm needs GPUs to train, so these tests check which layers are replaced, and that they compute the same."""

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from anysize.training.update import make_sync_batch_norms, replace_layers
from drawn import random_model
from maskrcnn_kit import network as maskrcnn


def synced(network):
    return {name for name, layer in network.named_modules() if isinstance(layer, nn.SyncBatchNorm)}


def test_a_dense_network_is_converted_for_the_step_only_and_keeps_its_tensors(tmp_path):
    network = random_model(tmp_path).network
    norms = {name for name, layer in network.named_modules() if isinstance(layer, nn.BatchNorm2d)}
    before = network.state_dict(keep_vars=True)
    with replace_layers(network, make_sync_batch_norms(network, None)):
        assert synced(network) == norms and any(name.startswith("head.") for name in norms)
        during = network.state_dict(keep_vars=True)
    assert during.keys() == before.keys() and all(during[name] is before[name] for name in before)
    assert not synced(network)


def test_a_detection_head_and_frozen_layers_are_not_converted():
    network = maskrcnn()
    norms = [layer for layer in network.backbone.modules() if isinstance(layer, nn.BatchNorm2d)]
    network.backbone.freeze(norms[:1])
    assert list(make_sync_batch_norms(network, None)) == norms[1:] != []


def test_a_norm_with_an_activation_keeps_it(tmp_path):
    network = random_model(tmp_path).network
    network.backbone.extra = BatchNormAct2d(3)
    converted, maps = make_sync_batch_norms(network, None)[network.backbone.extra], torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(converted(maps), network.backbone.extra(maps))
