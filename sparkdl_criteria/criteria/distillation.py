from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class DistillationCriterion(BuiltInCriterion):
    pass
