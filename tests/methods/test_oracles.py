"""Each method's loss, and its gradient for every weight, against lightly or the paper's formula.

An oracle borrows the method's networks and nothing else of it.
"""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly import loss as lightly
from lightly.loss.lejepa_loss import SIGReg
from lightly.loss.swav_loss import sinkhorn as lightly_sinkhorn
from lightly.models import utils as lightly_utils
from lightly.models.modules import NNMemoryBankModule
from torch.nn import functional as F

from selfsup.methods.ibot import draw_masks
from selfsup.methods.mae import patches
from selfsup.methods.swav import sinkhorn
from selfsup.ops.losses import cross_moments
from selfsup.weights.load import load_backbone
from tests.methods.tiny import METHODS, build, gradients, step, views


def student(model, x):
    return model.projector(model.backbone(x))


def teacher(model, x):
    return model.teacher["projector"](model.teacher["backbone"](x))


def multi_crop(model, x):
    features = [model.backbone(torch.cat(x[i : i + 2])) for i in range(0, len(x), 2)]
    return model.projector(torch.cat(features)).chunk(len(x))


def cosines(z, prototypes):
    return F.cosine_similarity(z[:, None], prototypes.weight[None], dim=2)


def filled(bank, queue):
    bank.bank = queue.entries.clone()
    return bank


def against_queue(q, k, queue, temperature):
    loss = lightly.NTXentLoss(temperature, memory_bank_size=tuple(queue.entries.shape))
    filled(loss.memory_bank, queue)
    return loss(q, k)


def info_nce(q, k, temperature):
    weights = (F.cosine_similarity(q[:, None], k[None], dim=2) / temperature).exp()
    return -(weights.diagonal() / weights.sum(1)).log().mean()


def simclr(model, x):
    return lightly.NTXentLoss(0.2)(*multi_crop(model, x))


def mocov2(model, x):
    pairs = [x, x[::-1]] if model.symmetric else [x]
    terms = [
        against_queue(student(model, a), teacher(model, b), model.queue, 0.2) for a, b in pairs
    ]
    return sum(terms) / len(terms)


def crossed(model, x, target):
    return [
        (model.predictor(student(model, a)), target(model, b).detach()) for a, b in (x, x[::-1])
    ]


def mocov3(model, x):
    return sum(2 * 0.2 * info_nce(q, k, 0.2) for q, k in crossed(model, x, teacher))


def byol(model, x):
    return sum(
        2 + 2 * lightly.NegativeCosineSimilarity()(*pair) for pair in crossed(model, x, teacher)
    )


def simsiam(model, x):
    return sum(lightly.NegativeCosineSimilarity()(*pair) / 2 for pair in crossed(model, x, student))


def nnclr(model, x):
    bank = filled(NNMemoryBankModule(tuple(model.queue.entries.shape)), model.queue)
    pairs = crossed(model, x, student)
    return sum(info_nce(bank(z, update=False), p, 0.1) / 2 for p, z in pairs)


def barlowtwins(model, x):
    return lightly.BarlowTwinsLoss()(*(student(model, view) for view in x))


def vicreg(model, x):
    return lightly.VICRegLoss()(*(student(model, view) for view in x))


def swav(model, x):
    scores = [cosines(z, model.prototypes) for z in multi_crop(model, x)]
    past = [cosines(queue.entries, model.prototypes) for queue in model.queues]
    return lightly.SwaVLoss()(scores[:2], scores[2:], past or None)[0]


def dino(model, x):
    loss = lightly.DINOLoss(len(model.center))
    loss.center.copy_(model.center)
    targets = cosines(teacher(model, torch.cat(x[:2])), model.teacher["prototypes"]).chunk(2)
    scores = [cosines(z, model.prototypes) for z in multi_crop(model, x)]
    value = loss(targets, scores, teacher_temp=0.055)
    model.center.copy_(loss.center[0, 0])
    return value


def lejepa(model, x):
    """Both terms cover all views, as in the paper. Some releases of lightly take the small ones."""
    z = torch.stack(multi_crop(model, x))
    return 0.05 * SIGReg(num_vectors=256)(z) + 0.95 * F.mse_loss(z, z[:2].mean(0).expand_as(z))


def densecl(model, x):
    def encode(parts, images):
        cells = parts["backbone"].feature_maps(images)[-1].flatten(2).mT
        dense = parts["dense_projector"](cells.flatten(0, 1)).unflatten(0, cells.shape[:2])
        return parts["projector"](cells.mean(1)), cells, dense

    q, q_cells, q_dense = encode(dict(model.named_children()), x[0])
    k, k_cells, k_dense = encode(model.teacher, x[1])
    matches = lightly_utils.select_most_similar(q_cells, k_cells, k_dense)
    dense = against_queue(q_dense.flatten(0, 1), matches.flatten(0, 1), model.dense_queue, 0.2)
    return 0.7 * against_queue(q, k, model.queue, 0.2) + 0.3 * dense


def mae(model, x):
    """The paper's way: put the tokens back in place, decode all, and score the hidden ones."""
    order, decoder = torch.rand(8, 16).argsort(1), model.decoder
    encoded = decoder.embed(model.backbone.tokens(x[0], order[:, :4]))
    tokens = lightly_utils.repeat_token(decoder.mask_token, (8, 17))
    tokens = lightly_utils.set_at_index(tokens, F.pad(order[:, :4] + 1, (1, 0)), encoded)
    table = lightly_utils.get_2d_sine_cosine_positional_embedding(32, 4, num_prefix_tokens=1)
    decoded = decoder.blocks(tokens + torch.as_tensor(table).float())
    predicted = decoder.pixels(decoder.norm(decoded))[:, 1:]
    target = lightly_utils.normalize_mean_var(lightly_utils.patchify(x[0], 4))
    return lightly_utils.get_at_index((predicted - target) ** 2, order[:, 4:]).mean()


def ibot(model, x, balanced=False):
    """Every patch goes through the heads, as in the authors' code, and a mask picks afterwards."""
    hidden = draw_masks(8, (4, 4), 0.5, (0.1, 0.5), torch.device("cpu")).hidden
    large, heat, count = torch.cat(x[:2]), model.teacher_temperature(), len(model.center)

    def heads(parts, tokens):
        own = "patch_" if "patch_projector" in parts else ""
        patches = parts[own + "projector"](tokens[:, 1:].flatten(0, 1))
        image = cosines(parts["projector"](tokens[:, 0]), parts["prototypes"])
        return image, cosines(patches, parts[own + "prototypes"])[hidden.flatten()]

    parts = dict(model.named_children())
    tokens = model.backbone.tokens(large, mask=hidden, mask_token=model.mask_token)
    image, patches = heads(parts, tokens)
    small = cosines(student(model, torch.cat(x[2:])), model.prototypes)
    targets = heads(model.teacher, model.teacher["backbone"].tokens(large))
    of_images, of_patches = lightly.DINOLoss(count), lightly.IBOTPatchLoss(count)
    if balanced:  # as scores whose plain softmax is that assignment
        targets = [heat * lightly_sinkhorn(one, 3, heat).log() for one in targets]
    else:
        of_images.center.copy_(model.center)
        of_patches.center.center.copy_(model.patch_center)
    value = of_images(targets[0].chunk(2), [*image.chunk(2), *small.chunk(2)], heat)
    value = value + of_patches(targets[1], patches, hidden.view(16, 4, 4), heat)
    if not balanced:
        model.center.copy_(of_images.center[0, 0])
        model.patch_center.copy_(of_patches.center.value[0])
    return (value, tokens) if type(model).__name__ == "DINOv2" else value


def dinov2(model, x):
    value, tokens = ibot(model, x, model.centering == "sinkhorn")
    value = value + 0.1 * sum(map(lightly.KoLeoLoss(), tokens[:, 0].chunk(2)))
    if model.gram_weight:
        now, then = (
            F.cosine_similarity(one[:, 1:, None], one[:, None, 1:], dim=3)
            for one in (tokens, model.anchor.tokens(torch.cat(x[:2])))
        )
        value = value + 2 * (torch.linalg.matrix_norm(now - then) ** 2).mean() / 16**2
    return value


def ijepa(model, x):
    """The paper's way: one image and one block at a time."""
    net, errors = model.predictor, []
    table = lightly_utils.get_2d_sine_cosine_positional_embedding(32, 4, num_prefix_tokens=0)
    table = torch.as_tensor(table).float()
    for image, context, blocks in zip(x[0][:, None], *model.draw(x[0])):
        wanted = model.teacher["backbone"].tokens(image)[0, 1:]
        wanted = (wanted - wanted.mean(1, True)) / (wanted.var(1, False, True) + 1e-5).sqrt()
        known = net.embed(model.backbone.tokens(image, context[None])[0, 1:]) + table[context]
        for block in blocks:
            answers = net.blocks(torch.cat([known, net.mask_token[0] + table[block]])[None])
            errors.append(F.huber_loss(net.out(net.norm(answers[0, len(known) :])), wanted[block]))
    return sum(errors) / len(errors)


def distill(model, x):
    torch.manual_seed(0)
    targets = load_backbone("random:convnet")(torch.cat(x)).detach()
    predicted = torch.cat([student(model, view) for view in x])[:, : targets.shape[1]]
    return F.cosine_embedding_loss(predicted, targets, torch.ones(len(targets)))


def diet(model, x):
    z = F.normalize(torch.cat([model.backbone(view) for view in x]))
    wanted = 0.7 * torch.eye(40)[:8].repeat(2, 1) + 0.3 / 40
    return -(wanted * (model.classifier(z) / 0.1).log_softmax(1)).sum(1).mean()


CASES = [
    ("SimCLR", simclr, {}),
    ("MoCoV2", mocov2, dict(bn_groups=1)),
    ("MoCoV2", mocov2, dict(bn_groups=1, symmetric=True, head_norm=True)),
    ("MoCoV3", mocov3, {}),
    ("BYOL", byol, {}),
    ("SimSiam", simsiam, {}),
    ("NNCLR", nnclr, {}),
    ("BarlowTwins", barlowtwins, {}),
    ("BarlowTwins", barlowtwins, dict(out_dim=4)),
    ("VICReg", vicreg, {}),
    ("VICReg", vicreg, dict(out_dim=4)),
    ("SwAV", swav, {}),
    ("SwAV", swav, dict(queue_size=0)),
    ("DINO", dino, dict(teacher_temperature=0.07, temperature_warmup=1.0)),
    ("LeJEPA", lejepa, {}),
    ("DenseCL", densecl, dict(bn_groups=1, dense_weight=0.3)),
    ("MAE", mae, {}),
    ("IBOT", ibot, {}),
    ("DINOv2", dinov2, {}),
    ("DINOv2", dinov2, dict(centering="mean", shared_head=True, gram_weight=2.0)),
    ("IJEPA", ijepa, {}),
    ("Distill", distill, {}),
    ("DIET", diet, {}),
]


def test_every_method_has_an_oracle():
    assert {name for name, _, _ in CASES} == set(METHODS)


@pytest.mark.parametrize(("name", "oracle", "options"), CASES)
def test_loss_and_gradients_match_the_oracle(name, oracle, options):
    model = build(name, **options)
    model.progress = 0.5
    with torch.no_grad():  # away from the start, where student and teacher are the same
        for weight in model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
        step(model, views(name, seed=5))
    twin = copy.deepcopy(model)
    torch.manual_seed(2)
    found = step(model, views(name))["loss"]
    torch.manual_seed(2)
    expected = oracle(twin, views(name))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    wanted = gradients(twin, expected)
    largest = max(gradient.abs().max().item() for gradient in wanted.values())
    torch.testing.assert_close(gradients(model, found), wanted, atol=1e-5 * largest, rtol=1e-5)
    for key in {"center", "patch_center"} & dict(model.named_buffers()).keys():
        torch.testing.assert_close(model.get_buffer(key), twin.get_buffer(key))


@given(rows=st.integers(1, 12), columns=st.integers(1, 12), seed=st.integers(0, 99))
def test_cross_moments_are_those_of_the_whole_matrix(rows, columns, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(2, rows, columns, dtype=torch.float64)
    matrix = a.T @ b
    rest = matrix[~torch.eye(columns, dtype=torch.bool)].square().sum()
    torch.testing.assert_close(cross_moments(a, b), (matrix.diagonal(), rest))


@given(rows=st.integers(1, 12), columns=st.integers(1, 12), epsilon=st.floats(0.03, 1))
def test_sinkhorn_matches_lightly(rows, columns, epsilon):
    torch.manual_seed(0)
    scores = 2 * torch.rand(rows, columns) - 1
    torch.testing.assert_close(sinkhorn(scores, epsilon, 3), lightly_sinkhorn(scores, 3, epsilon))


def test_sinkhorn_does_not_overflow_at_a_small_epsilon():
    assert torch.equal(sinkhorn(torch.eye(3), 0.001, 3), torch.eye(3))


def test_patches_of_an_image_that_the_patch_size_does_not_divide():
    image = torch.arange(1.0, 3 * 5 * 7 + 1).view(1, 3, 5, 7)
    found = patches(image, 4).view(2, 2, 4, 4, 3)
    assert torch.equal(found[0, 1, :, :3], image[0, :, :4, 4:].permute(1, 2, 0))
    assert found.sum() == image.sum()
