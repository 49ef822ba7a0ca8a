from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class SoftDiceCriterion(BuiltInCriterion):
    pass


class TverskyCriterion(BuiltInCriterion):
    pass
