import copy

import pytest
import torch
from sklearn.metrics import log_loss

from selfsup.errors import SelfsupError
from selfsup.models.classifier import Classifier
from tests.methods.tiny import CONVNET, views

IMAGES, LABELS = views("SimCLR", 6)[0], torch.tensor([0, 1, 2, 2, 1, 0])


def classifier(**options):
    torch.manual_seed(0)
    model = Classifier(backbone=CONVNET, classes=["a", "b", "c"], **options).train()
    torch.nn.init.normal_(model.head.weight)
    return model


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_backbone_keeps_its_weights_and_statistics(frozen):
    model = classifier(frozen=frozen, feature_norm=True)
    before = copy.deepcopy(model.state_dict())
    model([IMAGES], LABELS, mode="loss")["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1).step()
    model.after_training()
    same = {key for key, value in model.state_dict().items() if torch.equal(value, before[key])}
    assert same == {key for key in before if frozen and key.startswith("backbone.")}


def test_a_change_to_a_frozen_backbone_is_an_error():
    model = classifier()
    model(IMAGES, LABELS, mode="loss")
    model.backbone.train()(IMAGES)
    with pytest.raises(SelfsupError, match=r"frozen backbone changed.*running_mean"):
        model.after_training()


def test_loss_and_accuracy_match_scikit_learn():
    model = classifier()
    logits = model(IMAGES, mode="test")["head0"].detach()
    found = model(IMAGES, LABELS, mode="loss")
    assert found["loss"].item() == pytest.approx(
        log_loss(LABELS, logits.double().softmax(1).numpy()), rel=1e-5
    )
    assert found["top1"].item() == pytest.approx(100 * (logits.argmax(1) == LABELS).sum() / 6)


def test_unknown_entries_of_several_labels_do_not_count():
    model = classifier()
    labels = torch.tensor([[1, 0, -1], [-1, 1, 1], [0, 0, 0]] * 2, dtype=torch.int8)
    chances = model(IMAGES, mode="test")["head0"].detach().sigmoid()
    expected = log_loss(labels[labels >= 0], chances[labels >= 0])
    assert model(IMAGES, labels, mode="loss")["loss"].item() == pytest.approx(expected, rel=1e-5)


def test_data_without_labels_is_refused():
    with pytest.raises(SelfsupError, match="needs labelled images"):
        Classifier(backbone=CONVNET)
