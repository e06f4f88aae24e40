"""Cameras and 3D boxes, with plain arithmetic to check raydl's against."""

import itertools
import math

import numpy as np

from raydl import samplers
from tests.helpers.support import loader

HEIGHT, WIDTH = 48, 64
K = np.array([[40.0, 0, WIDTH / 2], [0, 40, HEIGHT / 2], [0, 0, 1]])
RANGE = (-20, -20, -4, 20, 20, 4)


def pose(degrees=0, position=(0, 0, 0)):
    """From the scene to an upright camera that looks this many degrees to the left of +x."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = np.eye(4)
    matrix[:3, :3] = [[sin, -cos, 0], [0, 0, -1], [cos, sin, 0]]
    matrix[:3, 3] = -matrix[:3, :3] @ position
    return matrix


def blank():
    return np.zeros((HEIGHT, WIDTH, 3), np.uint8)


def cam(degrees=0, **more):
    return {"image": blank(), "K": K, "E": pose(degrees, (0.5, 0.2, 1)), **more}


def box(x, y, z=0, size=(4, 2, 1.5), yaw=0):
    return [x, y, z, *size, yaw]


def random_boxes(chance, count, reach=25):
    low = [-reach, -reach, -2, 0.5, 0.5, 0.5, -math.pi, -9, -9]
    high = [reach, reach, 2, 12, 4, 4, math.pi, 9, 9]
    return chance.uniform(low, high, (count, 9))


def corners(box):
    """The last four are at the front. Neighbours in a group of four differ in height."""
    x, y, z, length, width, height, yaw = map(float, box[:7])
    found = []
    for ahead, left, up in itertools.product((-0.5, 0.5), repeat=3):
        dx = ahead * length * math.cos(yaw) - left * width * math.sin(yaw)
        dy = ahead * length * math.sin(yaw) + left * width * math.cos(yaw)
        found.append((x + dx, y + dy, z + up * height))
    return np.array(found)


def apply(matrix, points):
    matrix = np.asarray(matrix, np.float64)
    return np.asarray(points)[..., :3] @ matrix[:3, :3].T + matrix[:3, 3]


def run(steps, sample, seed=0):
    """One sample through a loader, as a collate function gets it."""
    return next(iter(loader([sample], 1, transform=steps, seed=seed, collate=_first)))


def batches(steps, samples, **options):
    """A loader with all the samples in one batch, in their order."""
    return loader(samples, len(samples), transform=steps, sampler=samplers.Sequential(), **options)


def _first(samples):
    return samples[0]
