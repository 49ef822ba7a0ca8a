from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class HuberCriterion(BuiltInCriterion):
    pass


class QuantileCriterion(BuiltInCriterion):
    pass
