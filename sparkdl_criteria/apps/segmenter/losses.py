"""The criteria that the segmenter can train with."""

import enum

import sparkdl_criteria as sdc


class Loss(str, enum.Enum):
    """The values of `--loss`."""

    CROSS_ENTROPY = "cross-entropy"
    WITH_DICE = "cross-entropy+dice"

    def criterion(self, rank: int) -> sdc.Criterion:
        """For patches with `rank` axes, whose classes count from 0."""
        kind = sdc.SpatialCrossEntropyCriterion if rank == 2 else sdc.VolumetricCrossEntropyCriterion
        if self is Loss.CROSS_ENTROPY:
            return kind(index_base=0)
        return sdc.MultiCriterion().add(kind(index_base=0)).add(sdc.SoftDiceCriterion(index_base=0))
