from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class CTCCriterion(BuiltInCriterion):
    pass
