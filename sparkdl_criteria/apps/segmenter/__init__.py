"""The segmenter: a pool-and-unpool network that gives each pixel or voxel a class."""

from sparkdl_criteria.apps.segmenter.network import Segmenter

__all__ = ["Segmenter"]
