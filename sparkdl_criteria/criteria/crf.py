from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class CRFCriterion(BuiltInCriterion):
    pass
