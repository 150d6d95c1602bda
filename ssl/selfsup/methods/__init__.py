"""Pretraining methods, one to a file."""

import importlib
import pkgutil

from selfsup.methods.barlowtwins import BarlowTwins
from selfsup.methods.base import Method
from selfsup.methods.byol import BYOL
from selfsup.methods.densecl import DenseCL
from selfsup.methods.dino import DINO
from selfsup.methods.dinov2 import DINOv2
from selfsup.methods.distill import Distill
from selfsup.methods.ibot import IBOT
from selfsup.methods.ijepa import IJEPA
from selfsup.methods.lejepa import LeJEPA
from selfsup.methods.mae import MAE
from selfsup.methods.mocov2 import MoCoV2
from selfsup.methods.mocov3 import MoCoV3
from selfsup.methods.nnclr import NNCLR
from selfsup.methods.simclr import SimCLR
from selfsup.methods.simsiam import SimSiam
from selfsup.methods.swav import SwAV
from selfsup.methods.teacher import MomentumMethod
from selfsup.methods.vicreg import VICReg
from selfsup.models.classifier import Classifier

__all__ = [
    "BYOL",
    "DINO",
    "IBOT",
    "IJEPA",
    "MAE",
    "NNCLR",
    "BarlowTwins",
    "Classifier",
    "DINOv2",
    "DenseCL",
    "Distill",
    "LeJEPA",
    "Method",
    "MoCoV2",
    "MoCoV3",
    "MomentumMethod",
    "SimCLR",
    "SimSiam",
    "SwAV",
    "VICReg",
]

# Every file here registers its method, whether or not it is named above.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
