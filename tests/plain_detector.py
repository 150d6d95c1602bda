"""A detector called directly, one picture at a time: the oracle for pipelines and exports."""

import numpy as np
import torch

from selfsup.data import geometry
from selfsup.data.targets.detections import Detections, in_original_pixels


@torch.no_grad()
def detect(model, pictures):
    results = []
    for picture in pictures:
        size = geometry.fitted_size(picture.shape[:2], model.preprocessing.image_size)
        resized = torch.from_numpy(np.array(geometry.resize(picture, size)))
        (found,) = model(resized[None].permute(0, 3, 1, 2), mode="predict")
        arrays = {name: value.numpy() for name, value in found.items()}
        results.append(Detections(**in_original_pixels(arrays, size[::-1], picture.shape[1::-1])))
    return results
