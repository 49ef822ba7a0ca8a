from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


class InfoNCECriterion(BuiltInCriterion):
    pass
